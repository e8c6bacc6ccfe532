"""Finds a run's files, and joins what each of them knows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, permutations
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import PREVIEW_CHARACTERS, is_transcript
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dump_file import dump_files, read_dump
from retain_grpo.runs.dumps import Dumps, Judging
from retain_grpo.runs.evaluations import evaluation_files, read_evaluations
from retain_grpo.runs.prompt_set import TRAINING, VALIDATION, PromptSet
from retain_grpo.runs.recorded import Recorded, find_history, read_recorded
from retain_grpo.runs.twins import borrow_keys, borrow_responses, mark_protected
from retain_grpo.store.checkpoint import STATE_FILE
from retain_grpo.store.history import FOLDER as HISTORY_FOLDER
from retain_grpo.store.history import copies_by_name
from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError

_FLAGS = {TRAINING: "--rollout_data_dir", VALIDATION: "--validation_data_dir"}


@dataclass(frozen=True)
class RunFiles:
    """Where a run's files are: its history and its dumps, of which either may be missing."""

    folder: Path
    history: Path | None
    dumps: dict[str, Path]  # under TRAINING and VALIDATION
    doubts: list[str]  # about dumps and histories that were passed over

    @classmethod
    def find(cls, folder: Path, rollouts: Path | None = None, validation: Path | None = None) -> "RunFiles":
        """Find the files of the run in `folder`. Dumps that are not named are sought there and in its subfolders."""
        named = {kind: path for kind, path in ((TRAINING, rollouts), (VALIDATION, validation)) if path}
        for path in (folder, *named.values()):
            if not path.is_dir():
                raise RetainError(f"{path} is not a folder. Give a run's folder, or a folder of verl's dumps.")
        taken = [path.resolve() for path in named.values()]
        places = (folder, *sorted(filter(Path.is_dir, folder.iterdir())))
        found: dict[str, list[Path]] = defaultdict(list)
        for place in places:
            if dump_files(place) and place.resolve() not in taken:
                found[_kind_of(place)].append(place)
        doubts = [
            f"Both {alike[0]} and {alike[1]} look like {kind} dumps. If they are two runs, give each as a RUN_DIR. "
            f"Otherwise say which to read, with {' or '.join(_FLAGS.values())}."
            for kind, alike in found.items()
            if len(alike) > 1 and kind not in named
        ]
        sure = {kind: alike[0] for kind, alike in found.items() if len(alike) == 1}
        of_histories: list[str] = []
        files = cls(folder, find_history(folder, of_histories), sure | named, [*doubts, *of_histories])
        if doubts and not files.history:
            raise RetainError(doubts[0])
        if not (files.history or files.dumps or evaluation_files(folder)):
            raise RetainError(
                f"{folder} has no prompt history yet, and none of verl's dumps. Give the trainer.rollout_data_dir or "
                "trainer.validation_data_dir of any run, or the trainer.default_local_dir of a run with a memory "
                "(+preset=watch is enough) that has taken a step."
            )
        return files

    def inner_runs(self) -> list[Path]:
        """The folders, up to two levels down, that hold a history or dumps of their own, as a later stage's may."""
        own = {self.folder / "checkpoints", self.folder / HISTORY_FOLDER, *self.dumps.values()}
        inner: list[Path] = []
        for folder in sorted([*self.folder.glob("*/"), *self.folder.glob("*/*/")]):
            is_part_of_a_run = any(folder.is_relative_to(taken) for taken in (*own, *inner))
            if not is_part_of_a_run and (find_history(folder, []) or _holds_dumps(folder)):
                inner.append(folder)
        return inner

    def paths(self) -> list[Path]:
        """The files that reading the run opens, which no output may replace."""
        paths = [path for folder in self.dumps.values() for path in dump_files(folder).values()]
        if self.history:
            paths += chain.from_iterable(copies_by_name([self.history]).values())
            paths += [*self.history.iterdir(), *self.history.parent.glob(f"*/{STATE_FILE}")]
        return paths + evaluation_files(self.folder)


def _holds_dumps(folder: Path) -> bool:
    """Whether a folder's subfolders are those of one run's dumps: of training, of validation, or one of each."""
    kinds = [_kind_of(place) for place in folder.glob("*/") if dump_files(place)]
    return len(set(kinds)) == len(kinds) > 0


def _kind_of(folder: Path) -> str:
    """Whether dumps are of TRAINING or VALIDATION, where verl adds a `reward` field.

    A reward function that returns a `reward` of its own takes that field out of validation's dumps, and puts it into
    RayPPOTrainer's of training, which have no `uid`. So there a name that begins as `val` or `rollouts` does decides.
    """
    files = dump_files(folder)
    row: Row = {}
    with suppress(OSError):  # reading the dumps will name the file
        row = next((row for path in files.values() for _, row in read_dump(path)), {})
    name = folder.resolve().name.lower()
    if "reward" not in row:
        return VALIDATION if re.match(r"e?val(s|id|idations?)?(?![a-z])", name) else TRAINING
    may_be_training = "uid" not in row and 0 not in files  # training begins at step 1
    return TRAINING if may_be_training and re.match(r"(train(ing)?[_-])?rollouts?(?![a-z0-9])", name) else VALIDATION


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
    for kind, folder in sorted(files.dumps.items()):
        try:
            dumps = Dumps(folder, kind, judging)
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


def _identify(dumps: Dumps, data: DataFiles) -> None:
    """Give dumped prompts the keys and sources of their rows in the data."""
    table = dumps.prompts.prompts
    table["key"] = [data.match(dumps.row_of(prompt)) or key for prompt, key in table.key.items()]
    table["source"] = table.key.map(data.sources).fillna(table.source)
    table["pooled"] |= table.key.isin(data.pooled)
