"""Joins what each of a run's files knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import PREVIEW_CHARACTERS, is_transcript
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dumps import Judging
from retain_grpo.runs.evaluations import read_evaluations
from retain_grpo.runs.prompt_set import TRAINING, Log, PromptSet
from retain_grpo.runs.recorded import Recorded, read_recorded
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.runs.twins import borrow_keys, borrow_responses, mark_protected
from retain_grpo.util.errors import RetainError


@dataclass(frozen=True)
class Run:
    """A finished run as tables, with all that its files say."""

    name: str
    files: RunFiles
    sets: list[PromptSet]  # training first, if the run's files show it
    recorded: Recorded | None  # with a history, whose prompts are then the first set
    dumped: PromptSet | None  # the training dumps, even where a history gives the counts
    evaluations: list[dict[str, Any]]  # the pass@k of each result of `eval`
    notes: list[str]  # what a reader should know about the files


def read_runs(runs: Sequence[RunFiles], judging: Judging | None = None, data: DataFiles | None = None) -> list[Run]:
    """Read each run's files. `judging` tells right from wrong in dumps, and `data` is the runs' training data."""
    names = _names([run.folder for run in runs])
    read = [
        _read_run(files, name, judging or Judging(), data or DataFiles([]))
        for files, name in zip(runs, names, strict=True)
    ]
    named = {run.folder.resolve() for run in runs}
    for run in read:
        if unnamed := [str(folder) for folder in run.files.inner_runs() if folder.resolve() not in named]:
            run.notes.append(
                f"This folder holds more runs, which are left out. Add each as a RUN_DIR: {' '.join(unnamed)}"
            )
    for plain, other in permutations(read, 2):
        if plain.dumped and other.recorded and not plain.recorded:
            borrow_keys(plain.dumped, other.recorded.prompts)
    return read


def _names(folders: list[Path]) -> list[str]:
    """The shortest ends of the folders' paths that tell them apart. The rest is no business of a page's reader."""
    resolved = map(Path.resolve, folders)
    places = [place.parent if place.name == "checkpoints" else place for place in resolved]  # a more telling name
    depth = 1
    while len({place.parts[-depth:] for place in places}) < len(set(places)):
        depth += 1
    return [Path(*place.parts[-depth:]).as_posix() for place in places]


def _read_run(files: RunFiles, name: str, judging: Judging, data: DataFiles) -> Run:
    notes = list(files.doubts)
    recorded = read_recorded(files.history, data, notes) if files.history else None
    sets = {TRAINING: recorded.prompts} if recorded else {}
    if recorded and judging != Judging():
        notes.append("The history holds the run's own verdicts. The flags for success apply only to verl's dumps.")
    dumped = None
    for kind in sorted(files.dumps):
        try:
            dumps = files.read_log(kind, judging)
        except RetainError as error:
            if not recorded:
                raise
            notes.append(f"The {kind} dumps are left out: {error}")
            continue
        if kind == TRAINING:
            dumped = dumps.prompts
        if kind in sets:  # the history counts, since it has also seen pre-init and the groups that verl dropped
            borrow_responses(sets[kind], dumps.prompts)
            continue
        notes += dumps.notes()
        if data.texts:
            _identify(dumps, data)
        sets[kind] = dumps.prompts
    if data.texts:
        for kind, each in sets.items():
            keys = [key for key in each.prompts.key if not is_transcript(key)]
            if missing := sum(key not in data.texts for key in keys):
                notes.append(f"{missing:,} of {len(keys):,} {kind} prompts are in none of the --data files.")
    if recorded:
        texts = map(recorded.prompts.text_of, recorded.prompts.prompts.index)
        if cut := sum(len(text) == PREVIEW_CHARACTERS for text in texts):
            notes.append(
                f"The history keeps only the last {PREVIEW_CHARACTERS} characters of {cut:,} prompts. "
                "Give --data for their whole text."
            )
    evaluations, evaluated = read_evaluations(files.folder, notes)
    if not (sets or evaluated):
        raise RetainError(" ".join([f"{files.folder} has no history, no dumps and no step_<N>.json of eval.", *notes]))
    all_sets = [*sets.values(), *evaluated]
    if recorded:
        for held_out in all_sets[1:]:
            mark_protected(held_out, recorded.prompts)
    return Run(name, files, all_sets, recorded, dumped, evaluations, notes)


def _identify(dumps: Log, data: DataFiles) -> None:
    """Give dumped prompts the keys and sources of their rows in the data."""
    table = dumps.prompts.prompts
    table["key"] = [data.match(dumps.row_of(prompt)) or key for prompt, key in table.key.items()]
    table["source"] = table.key.map(data.sources).fillna(table.source)
    table["pooled"] |= table.key.isin(data.pooled)
