"""The ways to train a stage. Each is a generator that yields when it is ready for step 1, and after every step."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from retain_grpo.bench.stages.language_model import Policy, Row
from retain_grpo.bench.stages.stage import AddedRow, KlLoss, Recipe, Rollouts, Stage, grpo_advantages
from retain_grpo.core.anchors import draw_anchors
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation, PromptMemory
from retain_grpo.core.plan import BatchSize, plan_step
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import BankSettings, MemorySettings
from retain_grpo.core.units import GroupUnits
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Floats

# The core only asks whether there are such files. Reading them is the trainer's job, which `Stage.earlier` stands for.
_PROTECTING = MemorySettings(protect_files="stage_1.parquet")


def _grpo(stage: Stage) -> Iterator[None]:
    while True:
        yield
        stage.update(_next_rollouts(stage))


def _mixing(stage: Stage, share: float) -> Iterator[None]:
    """Stage 1's prompts take `share` of each batch, and are sampled afresh."""
    earlier = _mixed_prompts(stage.recipe, share)
    while True:
        yield
        problems = [
            *islice(stage.next_problems, stage.recipe.batch_prompts - earlier),
            *islice(stage.next_earlier, earlier),
        ]
        stage.update(stage.roll_out(problems))


def _mixed_prompts(recipe: Recipe, share: float) -> int:
    return round(share * recipe.batch_prompts)


def _kl(stage: Stage, coefficient: float) -> Iterator[None]:
    """verl's `use_kl_loss`, with the model that stage 1 left as the reference."""
    kl = KlLoss(Policy(copy.deepcopy(stage.policy.model), stage.policy.stop), coefficient)
    while True:
        yield
        stage.update(_next_rollouts(stage), kl=kl)


def _rehearsal(stage: Stage, weight: float, row_share: float) -> Iterator[None]:
    """The memory and the draw of anchors, but each token gets `weight` units, whether or not it has slipped."""
    memory = _protecting_memory(stage, _PROTECTING)
    advantage = weight * _unit(stage)
    for step in count(1):
        yield
        rollouts = _next_rollouts(stage)
        _observe(memory, stage, rollouts, step)
        size = _size(stage, rollouts)
        drawn = draw_anchors(memory, math.ceil(row_share * size.rollouts), size.tokens)
        rows = [_row(memory.kept[key]) for key in drawn]
        stage.update(rollouts, [AddedRow(row, np.full(len(row.response), advantage)) for row in rows])


def _anchors(stage: Stage, weight: float, floor: float, row_share: float) -> Iterator[None]:
    """The product's core, driven as the trainer drives it for `algorithm.protect_files`."""
    settings = replace(_PROTECTING, anchor_weight=weight, anchor_floor=floor, anchor_row_share=row_share)
    memory = _protecting_memory(stage, settings)
    unit = _unit(stage)
    units = GroupUnits(lambda _key: unit)

    def score(responses: Sequence[KeptResponse]) -> list[Floats]:
        return stage.score([_row(response) for response in responses])

    for step in count(1):
        yield
        rollouts = _next_rollouts(stage)
        observation = _observe(memory, stage, rollouts, step)
        plan = plan_step(memory, observation, _size(stage, rollouts), units, score)
        plan.record_in(memory)
        stage.update(rollouts, [AddedRow(_row(replay.response), replay.advantages) for replay in plan.replays])


def _protecting_memory(stage: Stage, settings: MemorySettings) -> PromptMemory:
    bank = PromptMemoryBank.from_settings(BankSettings(rollout_n=stage.recipe.n))
    memory = PromptMemory(bank, [problem.key for problem in stage.problems], settings, stage.seed)
    memory.protect(problem.key for problem in stage.earlier)
    for rollouts in stage.roll_out_earlier():
        _observe(memory, stage, rollouts, step=0)
    return memory


def _observe(memory: PromptMemory, stage: Stage, rollouts: Rollouts, step: int) -> Observation:
    def fetch(positions: list[int]) -> list[KeptResponse | None]:
        return [
            KeptResponse.of(row.prompt, row.response) if len(row.response) < stage.recipe.response_limit else None
            for row in (rollouts.rows[position] for position in positions)
        ]

    return memory.observe(Rewards.of(rollouts.keys, rollouts.rewards), fetch, step)


def _next_rollouts(stage: Stage) -> Rollouts:
    return stage.roll_out(list(islice(stage.next_problems, stage.recipe.batch_prompts)))


def _unit(stage: Stage) -> float:
    """The estimator's advantage for one success among `n - 1` failures."""
    n = stage.recipe.n
    return float(grpo_advantages(np.eye(n)[0], n)[0])


def _size(stage: Stage, rollouts: Rollouts) -> BatchSize:
    return BatchSize(stage.recipe.batch_prompts, len(rollouts.rows), sum(row.tokens for row in rollouts.rows))


def _row(response: KeptResponse) -> Row:
    return Row(tuple(response.prompt_ids.tolist()), tuple(response.response_ids.tolist()))


_TRAINERS: dict[str, Callable[..., Iterator[None]]] = {
    "grpo": _grpo,
    "mixing": _mixing,
    "kl": _kl,
    "rehearsal": _rehearsal,
    "anchors": _anchors,
}
DEFAULT_SETTINGS: dict[str, dict[str, float]] = {
    "grpo": {},
    "mixing": {"share": 0.25},
    "kl": {"coefficient": 0.1},
    "rehearsal": {"weight": 0.4, "row_share": _PROTECTING.anchor_row_share},
    "anchors": {
        "weight": _PROTECTING.anchor_strength,
        "floor": _PROTECTING.anchor_floor,
        "row_share": _PROTECTING.anchor_row_share,
    },
}


@dataclass(frozen=True)
class Method:
    name: str
    settings: dict[str, float]

    @classmethod
    def parse(cls, text: str) -> "Method":
        """From `kl`, or with changes to its default settings: `anchors:weight=3.2,floor=0.1`."""
        name, _, changes = text.partition(":")
        if name not in DEFAULT_SETTINGS:
            raise RetainError(f"There is no method {name!r}. Choose from {', '.join(DEFAULT_SETTINGS)}.")
        settings = dict(DEFAULT_SETTINGS[name])
        for change in filter(None, changes.split(",")):
            key, _, value = change.partition("=")
            if key not in settings:
                raise RetainError(f"{name} has no setting {key!r}. It has: {', '.join(settings) or 'none'}.")
            settings[key] = _setting(key, value)
        return cls(name, settings)

    def check_against(self, recipe: Recipe) -> None:
        """Refuse a mixture that rounds to none."""
        if self.name != "mixing":
            return
        share = self.settings["share"]
        batch = recipe.batch_prompts
        if not 0 < _mixed_prompts(recipe, share) < batch:
            raise RetainError(f"With share={share:g}, one stage gets none of a batch's {batch} prompts.")

    def steps(self, stage: Stage) -> Iterator[None]:
        return _TRAINERS[self.name](stage, **self.settings)


def _setting(key: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if key == "floor":
        allowed = 0 <= value < math.inf
        wanted = "a number of at least 0"
    elif key == "share":
        allowed = 0 < value < 1
        wanted = "a number between 0 and 1"
    else:
        allowed = 0 < value < math.inf
        wanted = "a number above 0"
    if not allowed:
        raise RetainError(f"{key} must be {wanted}, not {text!r}.")
    return value
