"""The summary that ends a run's log: what the memory saved, added and found, and how to see more."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from omegaconf import DictConfig

from retain_grpo.core.memory import PromptMemory
from retain_grpo.training.step.metrics import SourceOf, Values

_DUMP_KEYS = ("rollout_data_dir", "validation_data_dir")  # under `trainer`, and also the report's flags


@dataclass
class Totals:
    """Sums over the updates of one launch. A sum is None if its feature is off."""

    first_step: int = 0
    last_step: int = 0
    updates: int = 0
    tokens: int = 0  # of the real batches' prompts and responses
    skipped_tokens: int | None = None
    replayed_tokens: int | None = None
    advantage_shares: float = 0.0  # of the replays

    def add(self, step: int, tokens: int, values: Values) -> None:
        """Count one update, whose real batch had so many `tokens`, from its metrics."""
        self.first_step = self.first_step or step
        self.last_step = step
        self.updates += 1
        self.tokens += tokens
        if "skipped_token_share" in values:
            self.skipped_tokens = (self.skipped_tokens or 0) + round(values["skipped_token_share"] * tokens)
        if "replayed_token_share" in values:
            self.replayed_tokens = (self.replayed_tokens or 0) + round(values["replayed_token_share"] * tokens)
            self.advantage_shares += values["replay_advantage_share"]


def closing_lines(totals: Totals, memory: PromptMemory, source_of: SourceOf, config: DictConfig) -> Iterator[str]:
    """The summary of a launch that has made at least one update, line by line."""
    yield f"Steps {totals.first_step} to {totals.last_step} had {totals.tokens:,} tokens in their batches."
    if (skipped := totals.skipped_tokens) is not None:
        yield f"Skipping left {skipped:,} of them out of the update ({skipped / totals.tokens:.0%})."
    if (replayed := totals.replayed_tokens) is not None:
        yield (
            f"Replay added {replayed:,} tokens ({replayed / totals.tokens:.0%}), with on average "
            f"{totals.advantage_shares / totals.updates:.0%} of an update's advantage."
        )
    yield from _slip_lines(memory, source_of)
    if memory.protected:
        yield "Slip can stay low while a pass rate falls. Only validation on other prompts shows that a source held."
    yield f"To see what was learned and forgotten, run: {_report_command(config, memory)}"


def _slip_lines(memory: PromptMemory, source_of: SourceOf) -> Iterator[str]:
    """For each protected source, the mean of its responses' slips when each was last anchored."""
    by_source = defaultdict(list)
    for key in memory.protected:
        by_source[source_of(key)].append(memory.kept.entry(key).slip if key in memory.kept else math.nan)
    for source, slips in sorted(by_source.items()):
        measured = [slip for slip in slips if not math.isnan(slip)]
        if measured:
            yield f"Protected {source!r}: a slip of {fmean(measured):.3f}, on {len(measured)} of {len(slips)} prompts."
        else:
            yield f"Protected {source!r}: none of its {len(slips)} prompts has a measured slip."


def _report_command(config: DictConfig, memory: PromptMemory) -> str:
    trainer = config.trainer
    words = ["retain-grpo", "report", str(Path(trainer.default_local_dir).absolute())]
    for key in _DUMP_KEYS:
        if trainer.get(key) and Path(trainer[key]).is_dir():
            words += [f"--{key}", str(Path(trainer[key]).absolute())]
    if memory.protected and "--validation_data_dir" in words and not config.data.custom_cls.path:
        words += _data_flags(config.data, memory.settings.protected_paths)
    return shlex.join(words)


def _data_flags(data: DictConfig, protected_paths: list[str]) -> list[str]:
    """The flags that name the run's local files. Dumps name no source, so without them none can be checked."""
    names = list(protected_paths)
    for files in (data.train_files, data.val_files):
        names += [files] if isinstance(files, str) else files
    paths = dict.fromkeys(Path(name).expanduser().absolute() for name in names)
    local = [str(path) for path in paths if path.is_file()]
    prompt_key = [] if data.prompt_key == "prompt" else ["--prompt_key", data.prompt_key]
    return ["--data", *local, *prompt_key] if local else []
