"""Whether kept responses fit the micro-batches of the run that takes them over."""

import pytest

from retain_grpo import RetainError
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.training.config.checks import check_kept_lengths

ACTOR = "actor_rollout_ref.actor"


@pytest.mark.parametrize(
    ("engine", "key"),
    [
        ("dp", "ulysses_sequence_parallel_size"),
        ("dp", "fsdp_config.ulysses_sequence_parallel_size"),
        ("megatron", "megatron.context_parallel_size"),
        ("veomni", "veomni.ulysses_parallel_size"),
        ("torchtitan", "torchtitan.tensor_parallel_size"),
    ],
)
def test_sequence_parallelism_multiplies_the_token_budget(configure, engine, key):
    budget = [f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=10"]
    config = configure(f"model_engine={engine}", f"{ACTOR}.{key}=4", *budget)
    kept = KeptResponses()
    kept.keep("fits", KeptResponse.of([3] * 10, [5] * 30))
    check_kept_lengths(config, kept)
    kept.keep("too long", KeptResponse.of([3] * 10, [5] * 31))
    with pytest.raises(RetainError, match=r"ppo_max_token_len_per_gpu to 11\."):
        check_kept_lengths(config, kept)
