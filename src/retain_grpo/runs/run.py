"""Joins what each of a run's files knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, combinations, permutations
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import PREVIEW_CHARACTERS, is_transcript
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dumps import Judging
from retain_grpo.runs.evaluations import read_evaluations
from retain_grpo.runs.logged import identify_prompts
from retain_grpo.runs.prompt_set import TRAINING, VALIDATION, PromptSet
from retain_grpo.runs.recorded import Recorded, read_recorded
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.runs.twins import borrow_keys, borrow_keys_of_questions, borrow_responses, mark_protected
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
    data = data or DataFiles([])
    read = [_read_run(files, name, judging or Judging(), data) for files, name in zip(runs, names, strict=True)]
    named = {run.folder.resolve() for run in runs}
    for run in read:
        if unnamed := [str(folder) for folder in run.files.inner_runs() if folder.resolve() not in named]:
            run.notes.append(
                f"This folder holds more runs, which are left out. Add each as a RUN_DIR: {' '.join(unnamed)}"
            )
    for plain, other in permutations(read, 2):
        if plain.dumped and other.recorded and not plain.recorded:
            borrow_keys(plain.dumped, other.recorded.prompts)
    for run in read:
        if run.recorded:  # only now, since matching needs a history's own texts and not those of its dumps
            _complete_history(run, data)
    _join_strangers(read, data)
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
    if files.table and data.prompt_key != "prompt" and not data.texts:
        raise RetainError("--prompt_key names the prompts' column in --data. For the table's, give --prompt_column.")
    notes = list(files.doubts)
    recorded = read_recorded(files.history, data, notes) if files.history else None
    sets = {TRAINING: recorded.prompts} if recorded else {}
    if recorded and judging != Judging():
        notes.append("The history holds the run's own verdicts. The flags for success apply only to verl's dumps.")
    logs = {}
    for kind in sorted(files.dumps):
        try:
            logs[kind] = files.read_log(kind, judging)
        except RetainError as error:
            if not recorded:
                raise
            notes.append(f"The {kind} dumps are left out: {error}")
    logged = identify_prompts(logs, data)
    for kind, each in logged.items():
        if kind not in sets:  # the history counts, since it has also seen pre-init and the groups that verl dropped
            notes += [*logs[kind].notes(), *each.notes]
            sets[kind] = each.prompts
    dumped = logged[TRAINING].prompts if TRAINING in logged else None
    evaluations, evaluated = read_evaluations(files.folder, notes)
    if not (sets or evaluated):
        raise RetainError(" ".join([f"{files.folder} has no history, no dumps and no step_<N>.json of eval.", *notes]))
    all_sets = [*sets.values(), *evaluated]
    if recorded:
        for held_out in all_sets[1:]:
            mark_protected(held_out, recorded.prompts, data)
    return Run(name, files, all_sets, recorded, dumped, evaluations, notes)


def _complete_history(run: Run, data: DataFiles) -> None:
    """Give a history's prompts what the run's dumps show of them, and say what they still lack."""
    assert run.recorded is not None
    prompts = run.recorded.prompts
    if run.dumped:
        borrow_responses(prompts, run.dumped, data)
    keys = [key for key in prompts.prompts.key if not is_transcript(key)]
    if data.texts and (missing := sum(key not in data.texts for key in keys)):
        run.notes.append(f"{missing:,} of {len(keys):,} training prompts are in none of the --data files.")
    if cut := sum(len(prompts.text_of(prompt)) == PREVIEW_CHARACTERS for prompt in prompts.prompts.index):
        run.notes.append(
            f"The history keeps only the last {PREVIEW_CHARACTERS} characters of {cut:,} prompts. "
            "Give --data for their whole text."
        )


def _join_strangers(runs: list[Run], data: DataFiles) -> None:
    """Where a run shares no prompt with another, match those that the data shows to ask the same, or else say so."""
    for earlier, run in combinations(runs, 2):
        if _keys(run).isdisjoint(_keys(earlier)):
            pairs = [(own, theirs) for own in run.sets for theirs in earlier.sets if own.name == theirs.name]
            if count := sum(borrow_keys_of_questions(own, theirs, data) for own, theirs in pairs):
                run.notes.append(
                    f"{count:,} prompts are questions of {earlier.name} under another system prompt, and are compared "
                    "with those. An export has the rows of both."
                )
    for run in runs if len(runs) > 1 else ():
        keys = _keys(run)
        if not keys <= data.texts.keys() and all(keys.isdisjoint(_keys(other)) for other in runs if other is not run):
            run.notes.append(
                "None of this run's prompts matched one of another run, so no prompt is compared. If the runs differ "
                "only in a system prompt or a chat template, give the files of each in --data."
            )


def _keys(run: Run) -> set[str]:
    """Those of the prompts that the trainer sampled."""
    sampled = [each.prompts.key for each in run.sets if each.name in (TRAINING, VALIDATION)]
    return {key for key in chain(*sampled) if not is_transcript(key)}
