"""Finds a run's files."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pandas as pd

from retain_grpo.runs.dump_file import dump_files, read_dump
from retain_grpo.runs.dumps import Dumps, Judging
from retain_grpo.runs.evaluations import evaluation_files
from retain_grpo.runs.prompt_set import TRAINING, VALIDATION, Log
from retain_grpo.runs.recorded import find_history
from retain_grpo.runs.table_columns import TableColumns
from retain_grpo.runs.table_files import FRAME, RunTable, find_table, is_table
from retain_grpo.runs.table_log import TableLog
from retain_grpo.store.checkpoint import STATE_FILE
from retain_grpo.store.history import FOLDER as HISTORY_FOLDER
from retain_grpo.store.history import copies_by_name
from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError

_FLAGS = {TRAINING: "--rollout_data_dir", VALIDATION: "--validation_data_dir"}


@dataclass(frozen=True)
class RunFiles:
    """Where a run's files are: its history and its dumps, of which either may be missing, or else its table."""

    folder: Path  # or the file that is the table
    history: Path | None
    dumps: dict[str, Path]  # under TRAINING and VALIDATION. A table's path is under TRAINING
    doubts: list[str]  # about files and flags that were passed over
    table: RunTable | None = None

    @classmethod
    def find(
        cls,
        folder: Path,
        rollouts: Path | None = None,
        validation: Path | None = None,
        columns: TableColumns | None = None,
    ) -> "RunFiles":
        """Find the files of the run in `folder`. Dumps that are not named are sought there and in its subfolders.

        A file is a table, and so may a folder be that has neither dumps nor a history. `columns` names a table's.
        """
        columns = columns or TableColumns()
        named = {kind: path for kind, path in ((TRAINING, rollouts), (VALIDATION, validation)) if path}
        if not folder.exists():
            raise RetainError(f"{folder} is not a folder or a file. Give a run's folder, verl's dumps, or a table.")
        for path in named.values():
            if not path.is_dir():
                raise RetainError(f"{path} is not a folder. Give a folder of verl's dumps.")
        if rollouts and folder.is_file():
            raise RetainError(f"{folder} and --rollout_data_dir each give the rollouts of training. Give one of them.")
        taken = [path.resolve() for path in named.values()]
        places = (folder, *sorted(filter(Path.is_dir, folder.iterdir()))) if folder.is_dir() else ()
        found: dict[str, list[Path]] = defaultdict(list)
        for place in places:
            if _are_dumps(place, columns) and place.resolve() not in taken:
                found[_kind_of(place)].append(place)
        doubts = [
            f"Both {alike[0]} and {alike[1]} look like {kind} dumps. If they are two runs, give each as a RUN_DIR. "
            f"Otherwise say which to read, with {' or '.join(_FLAGS.values())}."
            for kind, alike in found.items()
            if len(alike) > 1 and kind not in named
        ]
        sure = {kind: alike[0] for kind, alike in found.items() if len(alike) == 1}
        of_histories: list[str] = []
        history = find_history(folder, of_histories)
        if doubts and not history:
            raise RetainError(doubts[0])
        of_tables: list[str] = []
        if not (history or found or rollouts) and (table := find_table(folder, columns, of_tables)):
            return cls(folder, None, {TRAINING: folder} | named, of_tables, table)
        if flags := ", ".join(columns.named()):
            doubts.append(f"{folder} is not read as a table, so these do nothing there: {flags}.")
        files = cls(folder, history, sure | named, [*doubts, *of_histories])
        if not (files.history or files.dumps or evaluation_files(folder)):
            refusal = (
                f"{folder} has no prompt history yet, and none of verl's dumps. Give the trainer.rollout_data_dir or "
                "trainer.validation_data_dir of any run, or the trainer.default_local_dir of a run with a memory "
                "(+preset=watch is enough) that has taken a step. Nor has it a table with a prompt and a step, whose "
                "columns --prompt_column and --step_column can name."
            )
            raise RetainError(" ".join([refusal, *of_tables]))
        return files

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, columns: TableColumns) -> "RunFiles":
        """A run whose table is in memory."""
        return cls(FRAME, None, {TRAINING: FRAME}, [], RunTable(FRAME, columns, {FRAME: None}, frame))

    def read_log(self, kind: str, judging: Judging) -> Log:
        """Read `dumps[kind]`. Raises RetainError if it holds no rollout."""
        if self.table and kind == TRAINING:
            return TableLog(self.table, judging)
        return Dumps(self.dumps[kind], kind, judging)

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
        if self.table:
            paths += self.table.files
        if self.history:
            paths += chain.from_iterable(copies_by_name([self.history]).values())
            paths += [*self.history.iterdir(), *self.history.parent.glob(f"*/{STATE_FILE}")]
        return paths + evaluation_files(self.folder)


def _are_dumps(folder: Path, columns: TableColumns) -> bool:
    """Whether a folder's files are verl's dumps. A table's files may have the same names, as AReaL's do."""
    first = next(iter(dump_files(folder).values()), None)
    return first is not None and not is_table(first, columns)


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
