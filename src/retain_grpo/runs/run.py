"""Finds a run's files, and joins what each of them knows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from retain_grpo.data.keys import PREVIEW_CHARACTERS
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dumps import Dumps, Judging, dump_files, kind_of
from retain_grpo.runs.evaluations import Evaluations, evaluation_files, read_evaluations
from retain_grpo.runs.matching import TextIndex
from retain_grpo.runs.prompt_set import TRAINING, UNKNOWN_SOURCE, VALIDATION, PromptSet, Response
from retain_grpo.runs.recorded import Recorded, history_folder, read_recorded
from retain_grpo.util.errors import RetainError

_FLAGS = {TRAINING: "--rollout_data_dir", VALIDATION: "--validation_data_dir"}


@dataclass(frozen=True)
class RunFiles:
    """Where a run's files are."""

    folder: Path
    history: Path | None
    dumps: dict[str, Path]  # under TRAINING and VALIDATION
    doubts: list[str]  # about dumps that were passed over

    @classmethod
    def find(cls, folder: Path, rollouts: Path | None = None, validation: Path | None = None) -> "RunFiles":
        """Dumps that are not named are looked for in `folder` and its direct subfolders."""
        named = {kind: path for kind, path in ((TRAINING, rollouts), (VALIDATION, validation)) if path}
        for path in (folder, *named.values()):
            if not path.is_dir():
                raise RetainError(f"{path} is not a folder. Give a run's folder, or a folder of verl's dumps.")
        taken = [path.resolve() for path in named.values()]
        places = (folder, *sorted(filter(Path.is_dir, folder.iterdir())))
        found: dict[str, list[Path]] = defaultdict(list)
        for place in places:
            if dump_files(place) and place.resolve() not in taken:
                found[kind_of(place)].append(place)
        doubts = [
            f"Both {alike[0]} and {alike[1]} look like {kind} dumps. If they are two runs, give each as a RUN_DIR. "
            f"Otherwise say which to read, with {' or '.join(_FLAGS.values())}."
            for kind, alike in found.items()
            if len(alike) > 1 and kind not in named
        ]
        sure = {kind: alike[0] for kind, alike in found.items() if len(alike) == 1}
        files = cls(folder, history_folder(folder), sure | named, doubts)
        if doubts and not files.history:
            raise RetainError(doubts[0])
        if not (files.history or files.dumps or evaluation_files(folder)):
            raise RetainError(
                f"{folder} has no prompt history yet, and none of verl's dumps. Give the trainer.rollout_data_dir or "
                "trainer.validation_data_dir of any run, or the trainer.default_local_dir of a run with a memory "
                "(+preset=watch is enough) that has saved a checkpoint."
            )
        return files


@dataclass(frozen=True)
class Run:
    """All that the report knows of one run."""

    name: str
    files: RunFiles
    sets: list[PromptSet]  # training first, if the run's files show it
    recorded: Recorded | None
    evaluations: Evaluations
    notes: list[str]  # what a reader should know about the files

    @property
    def training(self) -> PromptSet | None:
        return self.sets[0] if self.sets[0].name == TRAINING else None

    @property
    def forgotten_keys(self) -> list[str]:
        """Training prompts only: to protect a held-out prompt is to train on it."""
        training = self.training
        return [] if training is None else training.prompts.key[training.falls.forgotten].tolist()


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
    if recorded and data:
        _note_missing(recorded.prompts, data, notes)
    for kind, folder in sorted(files.dumps.items()):
        dumps = Dumps(folder, judging)
        try:
            dumped = dumps.read(kind)
        except RetainError as error:
            if not recorded:
                raise
            notes.append(f"The {kind} dumps are left out: {error}")
            continue
        if kind in sets:  # the history counts, since it has also seen pre-init and the groups that verl dropped
            _borrow_responses(sets[kind], dumped)
            continue
        notes += dumps.notes(dumped)
        if data:
            _identify(dumped, dumps, data)
            _note_missing(dumped, data, notes)
        sets[kind] = dumped
    if recorded:
        _note_cut_texts(recorded.prompts, notes)
    evaluations = read_evaluations(files.folder, notes)
    if not (sets or evaluations.series):
        raise RetainError(" ".join([f"{files.folder} has no history, no dumps and no step_<N>.json of eval.", *notes]))
    return Run(name, files, [*sets.values(), *evaluations.series], recorded, evaluations, notes)


def _identify(dumped: PromptSet, dumps: Dumps, data: DataFiles) -> None:
    """Give dumped prompts the keys and sources of their rows in the data."""
    keys = dumped.prompts.key.tolist()
    sources = dumped.prompts.source.tolist()
    for prompt in range(len(keys)):
        if (position := data.match(dumps.first_row(prompt))) is not None:
            keys[prompt] = data.keys[position]
            sources[prompt] = data.sources[position] or UNKNOWN_SOURCE
    dumped.prompts = dumped.prompts.assign(key=keys, source=sources)


def _note_missing(prompts: PromptSet, data: DataFiles, notes: list[str]) -> None:
    if missing := sum(key not in data.position for key in prompts.prompts.key):
        notes.append(f"{missing:,} of {len(prompts.prompts):,} {prompts.name} prompts are in none of the --data files.")


def _note_cut_texts(prompts: PromptSet, notes: list[str]) -> None:
    if cut := sum(len(prompts.text_of(prompt)) == PREVIEW_CHARACTERS for prompt in range(len(prompts.prompts))):
        notes.append(
            f"The history keeps only the last {PREVIEW_CHARACTERS} characters of {cut:,} prompts. "
            "Give --data for their whole text."
        )


def _borrow_responses(recorded: PromptSet, dumped: PromptSet) -> None:
    """Let a history's prompts show the whole texts and responses of the dumps, where a text leaves no doubt."""
    recorded_text = recorded.text_of
    index = TextIndex([recorded_text(prompt) for prompt in range(len(recorded.prompts))])
    twins: dict[int, int | None] = {}
    for prompt in range(len(dumped.prompts)):
        if len(found := index.find(dumped.text_of(prompt))) == 1:
            twins[found[0]] = None if found[0] in twins else prompt

    def text_of(prompt: int) -> str:
        twin = twins.get(prompt)
        return recorded_text(prompt) if twin is None else dumped.text_of(twin)

    def find_response(prompt: int, start: int, end: int, right: bool) -> Response | None:
        twin = twins.get(prompt)
        return None if twin is None or not dumped.find_response else dumped.find_response(twin, start, end, right)

    recorded.text_of = text_of
    recorded.find_response = find_response
