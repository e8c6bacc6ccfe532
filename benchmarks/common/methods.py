"""Methods: ways to spend a trainer's budget. Each is an endless loop, which the trainer ends.

`on_policy` is verl's own loop, with or without our memory, and takes the settings that a user would give verl.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from typing import Any

from benchmarks.common.estimators import ESTIMATORS, group_units
from benchmarks.common.memory import TrainerMemory
from benchmarks.common.recipe import DEFAULT_N
from benchmarks.common.results import Record
from benchmarks.common.trainer import Loss, Trainer
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.baseline import ema_terms
from retain_grpo.core.groups import update_bank
from retain_grpo.core.predictor import retain_terms
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import MASTERY_FILTERS, BankSettings, MemorySettings
from retain_grpo.core.thinning import THIN_BELOW
from retain_grpo.core.units import RETAIN_UNITS, EmaUnits, Units
from retain_grpo.training.presets import preset_file
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Floats

_EMA = "ema_grpo"
_RETAIN = "retain_grpo"
_BANK_KEYS = ("mastery_filter", "mastery_soft_alpha")
_LOSS_KEYS = tuple(each.name for each in fields(Loss))
_MEMORY_KEYS = tuple(each.name for each in fields(MemorySettings) if not each.name.startswith(("protect_", "keep_key")))
ON_POLICY_KEYS = ("adv_estimator", "pre_init_memory_bank", "sound_only", *_BANK_KEYS, *_LOSS_KEYS, *_MEMORY_KEYS)
_CHOICES = {"adv_estimator": (*ESTIMATORS, _EMA, _RETAIN), "mastery_filter": MASTERY_FILTERS}


@dataclass(frozen=True)
class Method:
    """A named loop, which takes a trainer and `settings`. It also takes the keys in `optional`."""

    name: str
    loop: Callable[..., None]
    settings: Mapping[str, Any] = field(default_factory=dict)
    optional: Sequence[str] = ()

    @property
    def usual_n(self) -> int:
        """Its rollouts a prompt, unless the command says otherwise."""
        return 2 if self.settings.get("adv_estimator") == _RETAIN else DEFAULT_N

    def __hash__(self) -> int:
        return hash((self.name, frozenset(self.settings.items())))

    def __call__(self, trainer: Trainer) -> None:
        self.loop(trainer, **self.settings)


def parse_methods(texts: Sequence[str], known: Sequence[Method]) -> list[Method]:
    """Methods from their names, each with any changes to its settings: `kl`, or `anchors:weight=3.2,floor=0.1`."""
    by_name = {method.name: method for method in known}
    methods = []
    for text in texts:
        name, _, changes = text.partition(":")
        if name not in by_name:
            raise RetainError(f"There is no method {name!r}. Choose from {', '.join(by_name)}.")
        method = _changed(by_name[name], changes)
        if method in methods:
            raise RetainError(f"--methods names {name} twice with the same settings.")
        methods.append(method)
    return methods


def method_of(run: Record, known: Sequence[Method]) -> Method | None:
    """The method that a run's record names, with its settings. None if there is no longer such a method or setting."""
    for method in known:
        if method.name == run["method"] and set(run["settings"]) <= {*method.settings, *method.optional}:
            return replace(method, settings={**method.settings, **run["settings"]})
    return None


def _changed(method: Method, changes: str) -> Method:
    settings = dict(method.settings)
    keys = list(dict.fromkeys([*settings, *method.optional]))
    for change in filter(None, changes.split(",")):
        key, _, text = change.partition("=")
        if key not in keys:
            raise RetainError(f"{method.name} has no setting {key!r}. It has: {', '.join(keys) or 'none'}.")
        settings[key] = _value_of(key, text)
    MemorySettings(**{key: settings[key] for key in _MEMORY_KEYS if key in settings})  # refuses keys that conflict
    return replace(method, settings=settings)


def _value_of(key: str, text: str) -> str | float | None:
    if key in _CHOICES:
        if text not in _CHOICES[key]:
            raise RetainError(f"{key} must be one of {', '.join(_CHOICES[key])}, not {text!r}.")
        return text
    try:
        value = json.loads(text)
    except ValueError:
        value = math.nan
    if key == "rescue_max_uses":
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise RetainError(f"{key} must be a whole number of at least 1, or null, not {text!r}.")
    elif key == "keep_max_luck":
        if value is not None and not (isinstance(value, float) and 0 < value < 1):
            raise RetainError(f"{key} must be between 0 and 1, or null, not {text!r}.")
    elif not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise RetainError(f"{key} must be a number of at least 0, true or false, not {text!r}.")
    return value


def preset(name: str) -> dict[str, Any]:
    """The settings of `+preset=name`, from the file that verl's launch reads."""
    import yaml

    config = yaml.safe_load(preset_file(name).read_bytes())
    del config["algorithm"]["prompt_memory"]  # `on_policy` always has one
    return {"adv_estimator": config["preset_estimator"], **config["algorithm"]}


def on_policy(
    trainer: Trainer,
    adv_estimator: str = "grpo",
    pre_init_memory_bank: bool | None = None,
    sound_only: bool = False,
    history: bool = True,
    **keys: Any,
) -> None:
    """verl's loop: a batch of prompts, `n` rollouts of each, one update.

    `keys` are those of `Loss`, and ours under `algorithm.`. Unless it is set, pre-init is on only where it is read.
    `sound_only` is the oracle of `TrainerMemory`. With no `history`, `retain_grpo` meets every prompt as a new one.
    """
    recipe = trainer.recipe
    uses_retain = adv_estimator == _RETAIN
    if uses_retain:
        keys = {"skip_zero_advantage": "auto", "thin_below": THIN_BELOW, **keys}
    loss = Loss(**{key: keys.pop(key) for key in _LOSS_KEYS if key in keys})
    bank = BankSettings(max(recipe.n, 2), **{key: keys.pop(key) for key in _BANK_KEYS if key in keys})
    settings = MemorySettings(**keys)
    memory = TrainerMemory(trainer, PromptMemoryBank.from_settings(bank, uses_retain), settings, sound_only)
    uses_ema = adv_estimator == _EMA
    reads_the_bank = uses_ema or settings.degradation_gamma > 0
    pre_init = reads_the_bank if pre_init_memory_bank is None else pre_init_memory_bank
    units: Units = RETAIN_UNITS
    if not uses_retain:
        units = EmaUnits(memory.bank) if uses_ema else group_units(ESTIMATORS[adv_estimator], recipe.n)
    if settings.protect_files:
        memory.protect_earlier_stage()
    if settings.protect_transcripts:
        memory.protect_transcripts()
    shuffled = trainer.shuffled()
    while True:
        new = memory.admit_new_problems()
        if pre_init and len(new):
            memory.observe(trainer.roll_out(new))
        if settings.schedules_prompts:
            batch = trainer.roll_out(memory.core.scheduler.draw(recipe.batch_prompts))
        else:
            batch = trainer.roll_out(list(islice(shuffled, recipe.batch_prompts)))
        observation = memory.observe(batch)
        if uses_retain and history:
            advantages = retain_terms(memory.bank, observation.rewards, observation.groups).advantages()
        elif uses_retain:
            advantages = _as_at_a_first_visit(memory.bank, observation.rewards)
        elif uses_ema:
            advantages = ema_terms(bank, observation.rewards, observation.groups).advantages()
        else:
            advantages = ESTIMATORS[adv_estimator](batch.rewards, trainer.groups_of(batch))
        trainer.train(batch, advantages, memory.replays(batch, observation, units), loss)


def _as_at_a_first_visit(bank: PromptMemoryBank, rewards: Rewards) -> Floats:
    """The advantages of `retain_grpo` with `S = N = 0`. Of the `bank`, only the overall mean is read and moved."""
    empty = PromptMemoryBank.from_settings(bank.settings, pools_visits=True)
    empty.overall_mean = bank.overall_mean
    terms = retain_terms(empty, rewards, update_bank(empty, rewards))
    bank.overall_mean = empty.overall_mean
    return terms.advantages()
