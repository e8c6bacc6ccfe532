"""Finds a run's files, and joins what each of them knows."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from retain_grpo.data.keys import PREVIEW_CHARACTERS
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dump_file import dump_files, read_dump
from retain_grpo.runs.dumps import Dumps, Judging
from retain_grpo.runs.evaluations import evaluation_files, read_evaluations
from retain_grpo.runs.matching import TextIndex
from retain_grpo.runs.prompt_set import TRAINING, VALIDATION, PromptSet, Response
from retain_grpo.runs.recorded import Recorded, find_history, read_recorded
from retain_grpo.store.checkpoint import STATE_FILE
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

    def paths(self) -> list[Path]:
        """The files that reading the run opens, which no output may replace."""
        paths = [path for folder in self.dumps.values() for path in dump_files(folder).values()]
        if self.history:
            paths += chain.from_iterable(copies_by_name([self.history]).values())
            paths += [*self.history.iterdir(), *self.history.parent.glob(f"*/{STATE_FILE}")]
        return paths + evaluation_files(self.folder)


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
    evaluations: list[dict[str, Any]]  # the pass@k of each result of `eval`
    notes: list[str]  # what a reader should know about the files


def read_runs(runs: Sequence[RunFiles], judging: Judging | None = None, data: DataFiles | None = None) -> list[Run]:
    """Read each run's files. `judging` tells right from wrong in dumps, and `data` is the runs' training data."""
    names = _names([run.folder for run in runs])
    return [
        _read_run(files, name, judging or Judging(), data or DataFiles([]))
        for files, name in zip(runs, names, strict=True)
    ]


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
    for kind, folder in sorted(files.dumps.items()):
        try:
            dumps = Dumps(folder, kind, judging)
        except RetainError as error:
            if not recorded:
                raise
            notes.append(f"The {kind} dumps are left out: {error}")
            continue
        if kind in sets:  # the history counts, since it has also seen pre-init and the groups that verl dropped
            _borrow_responses(sets[kind], dumps.prompts)
            continue
        notes += dumps.notes()
        if data.texts:
            _identify(dumps, data)
        sets[kind] = dumps.prompts
    for kind, each in sets.items():
        if data.texts and (missing := sum(key not in data.texts for key in each.prompts.key)):
            notes.append(f"{missing:,} of {len(each.prompts):,} {kind} prompts are in none of the --data files.")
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
    return Run(name, files, [*sets.values(), *evaluated], recorded, evaluations, notes)


def _identify(dumps: Dumps, data: DataFiles) -> None:
    """Give dumped prompts the keys and sources of their rows in the data."""
    table = dumps.prompts.prompts
    table["key"] = [data.match(dumps.row_of(prompt)) or key for prompt, key in table.key.items()]
    table["source"] = table.key.map(data.sources).fillna(table.source)
    table["pooled"] |= table.key.isin(data.pooled)


def _borrow_responses(recorded: PromptSet, dumped: PromptSet) -> None:
    """Let a history's prompts show the whole texts and responses of the dumps, where a text leaves no doubt."""
    texts = list(map(recorded.text_of, recorded.prompts.index))
    copies = Counter(texts)
    index = TextIndex(texts)
    twins: dict[str, int | None] = {}  # the one dumped prompt that holds a text
    for prompt in dumped.prompts.index:
        if (found := index.find(dumped.text_of(prompt))) and copies[found[0]] == 1:
            twins[found[0]] = None if found[0] in twins else prompt

    def text_of(prompt: int) -> str:
        twin = twins.get(texts[prompt])
        return texts[prompt] if twin is None else dumped.text_of(twin)

    def find_response(prompt: int, start: int, end: int, right: bool) -> Response | None:
        twin = twins.get(texts[prompt])
        return None if twin is None or not dumped.find_response else dumped.find_response(twin, start, end, right)

    recorded.text_of = text_of
    recorded.find_response = find_response
