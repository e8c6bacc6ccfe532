"""The ways to train stage 2."""

from dataclasses import replace
from itertools import chain, islice, repeat

import numpy as np

from benchmarks.common.estimators import grpo, unit_of
from benchmarks.common.memory import TrainerMemory
from benchmarks.common.methods import Method, on_policy
from benchmarks.common.recipe import Recipe
from benchmarks.common.trainer import Trainer
from retain_grpo.core.anchors import protected_rows
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.settings import MemorySettings
from retain_grpo.util.errors import RetainError

# The core only asks whether there are such files. Reading them is verl's job, which `Trainer.earlier` stands for.
_PROTECTING = MemorySettings(protect_files=["stage_1.parquet"])


def _mixing(trainer: Trainer, share: float) -> None:
    """Stage 1's prompts take `share` of each batch, and are sampled afresh."""
    size = trainer.recipe.batch_prompts
    mixed_in = round(share * size)
    own = trainer.shuffled()
    earlier = chain.from_iterable(map(trainer.rng.permutation, repeat(trainer.earlier)))
    while True:
        batch = trainer.roll_out([*islice(own, size - mixed_in), *islice(earlier, mixed_in)])
        trainer.train(batch, grpo(batch.rewards, trainer.groups_of(batch)))


def _kl(trainer: Trainer, coefficient: float) -> None:
    """verl's `use_kl_loss`, with the model that stage 1 left as the reference."""
    on_policy(trainer, kl_loss_coef=coefficient)


def _rehearsal(trainer: Trainer, weight: float, row_share: float) -> None:
    """The memory and the rows of anchors, but nothing is scored: a uniform draw, and `weight` units for each token."""
    recipe = trainer.recipe
    memory = TrainerMemory(trainer, PromptMemoryBank(recipe.n), replace(_PROTECTING, protect_row_share=row_share))
    memory.protect_earlier_stage()
    core = memory.core
    advantage = weight * unit_of(grpo, recipe.n)
    problems = trainer.shuffled()
    while True:
        batch = trainer.roll_out(list(islice(problems, recipe.batch_prompts)))
        memory.observe(batch)
        drawn = core.protected.draw(protected_rows(core.settings, len(batch)), core.kept, core.anchor_rng)
        responses = [core.kept[key] for key in drawn]
        added = memory.as_rows(responses, [np.full(len(each.response_ids), advantage) for each in responses])
        trainer.train(batch, grpo(batch.rewards, trainer.groups_of(batch)), added)


def _anchors(trainer: Trainer, weight: float, floor: float, row_share: float) -> None:
    """What `algorithm.protect_files` does."""
    on_policy(
        trainer,
        protect_files=_PROTECTING.protect_files,
        protect_row_share=row_share,
        anchor_weight=weight,
        anchor_floor=floor,
        anchor_row_share=0,
    )


def _transcripts(trainer: Trainer, weight: float, row_share: float) -> None:
    """What `algorithm.protect_transcripts` does, given a right response to each of stage 1's training prompts."""
    files = ["stage_1.jsonl"]
    on_policy(trainer, protect_transcripts=files, protect_row_share=row_share, anchor_weight=weight, anchor_row_share=0)


GRPO = Method("grpo", on_policy)
METHODS = (
    GRPO,
    Method("mixing", _mixing, {"share": 0.25}),
    Method("kl", _kl, {"coefficient": 0.1}),
    Method("rehearsal", _rehearsal, {"weight": 0.4, "row_share": _PROTECTING.protect_row_share}),
    Method(
        "anchors",
        _anchors,
        {
            "weight": _PROTECTING.anchor_strength,
            "floor": _PROTECTING.anchor_floor,
            "row_share": _PROTECTING.protect_row_share,
        },
    ),
    Method(
        "transcripts", _transcripts, {"weight": _PROTECTING.anchor_strength, "row_share": _PROTECTING.protect_row_share}
    ),
)


def check_method(method: Method, recipe: Recipe) -> None:
    """Refuse a setting with which the remedy would do nothing."""
    for key, value in method.settings.items():
        if not value and key != "floor":
            raise RetainError(f"{key} must be a number above 0, not {value}.")
    share = method.settings.get("share")
    if share and not 0 < round(share * recipe.batch_prompts) < recipe.batch_prompts:
        raise RetainError(f"With share={share:g}, one stage gets none of a batch's {recipe.batch_prompts} prompts.")
