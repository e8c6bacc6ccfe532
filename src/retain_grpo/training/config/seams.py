"""The names in verl that we override or call. A verl is judged by whether it has them, and not by its version."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pkgutil import resolve_name

TESTED_RELEASES = ("0.7.1", "0.8.0", "0.9.0", "0.9.1")


@dataclass(frozen=True)
class Seam:
    """A function, method or table in verl that we override or call.

    `name` is `module:attribute`. `parameters` are the first that the function must take, in order.
    """

    name: str
    parameters: tuple[str, ...] = ()

    def fault(self) -> str | None:
        """What is wrong with this seam in the installed verl, such as "is missing". None if it is as we need it."""
        try:
            found = resolve_name(self.name)
        except AttributeError:
            return "is missing"
        except ImportError as error:
            return f"cannot be imported ({error})"
        if not self.parameters:
            return None
        taken = [name for name in inspect.signature(found).parameters if name != "self"]
        if tuple(taken[: len(self.parameters)]) != self.parameters:
            return f"takes ({', '.join(taken)}), and not ({', '.join(self.parameters)})"
        return None


def _seams(prefix: str, **parameters: str) -> list[Seam]:
    """A seam for each keyword, named `prefix` plus the keyword. Its value lists the parameters, with spaces."""
    return [Seam(f"{prefix}{name}", tuple(taken.split())) for name, taken in parameters.items()]


MEMORY = [
    *_seams("verl.trainer.ppo.core_algos:", ADV_ESTIMATOR_REGISTRY="", register_adv_est="", get_adv_estimator_fn=""),
    Seam("verl.trainer.ppo.ray_trainer:compute_advantage", ("data",)),
    Seam("verl.utils.checkpoint.checkpoint_manager:find_latest_ckpt_path"),
    Seam("verl.utils.dataset.rl_dataset:get_dataset_class"),
    Seam("verl.utils.reward_score:default_compute_score", ("data_source", "solution_str", "ground_truth")),
]
V1_TRAINER = _seams(
    "verl.trainer.ppo.v1.trainer_base:PPOTrainer.",
    fit="",
    step="",
    on_train_begin="",
    _init_dataloader="",
    _submit_batch_to_rollout="batch",
    _compute_reward_colocate="batch",
    _balance_batch="batch metrics",
    _compute_old_log_prob="batch metrics",
    _compute_ref_log_prob="batch metrics",
    _compute_advantage="batch metrics",
    _update_actor="batch metrics",
    _save_checkpoint="",
)
RAY_TRAINER = _seams(
    "verl.trainer.ppo.ray_trainer:RayPPOTrainer.",
    fit="",
    _create_dataloader="",
    _get_gen_batch="batch",
    _compute_reward_colocate="batch",
    _compute_old_log_prob="batch",
    _update_actor="batch",
    _save_checkpoint="",
    _load_checkpoint="",
)
# For replay and skipping, which give the actor a batch of another size.
ACTOR_BATCH = [
    Seam("verl.single_controller.base.worker:Worker._query_dispatch_info"),
    Seam("verl.utils.tensordict_utils:assign_non_tensor"),
]
# For replay with a model that has a processor.
MEDIA = [
    Seam("verl.experimental.agent_loop.single_turn_agent_loop:SingleTurnAgentLoop.process_vision_info", ("messages",)),
    *_seams(
        "verl.experimental.agent_loop.agent_loop:AgentLoopWorker.",
        _compute_multi_modal_inputs="output input_ids",
        _compute_position_ids="input_ids attention_mask multi_modal_inputs",
    ),
]


def faults(seams: Iterable[Seam]) -> Iterator[str]:
    """One line for each seam that the installed verl lacks."""
    import verl

    for seam in seams:
        if fault := seam.fault():
            yield f"verl {verl.__version__} lacks a seam that this run needs: {seam.name} {fault}."


def untested_release() -> str | None:
    """The warning for a verl that is not one of the tested releases."""
    import verl

    if verl.__version__ in TESTED_RELEASES:
        return None
    return (
        f"verl {verl.__version__} is not one of the tested releases ({', '.join(TESTED_RELEASES)}). It has the seams "
        "that the memory needs, so the run goes ahead. `retain-grpo demo` tries it out in a few minutes."
    )
