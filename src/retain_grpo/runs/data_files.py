"""The run's own data files, which know what dumps and histories do not: sources, whole texts and whole rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.data.keys import PromptIdentity, text_of
from retain_grpo.runs.matching import Chat, Match, Matcher
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE, Log, gold_text
from retain_grpo.tables.cells import Row
from retain_grpo.tables.training_data import training_rows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer

_ONLY_ALIKE = "hold a row's text, but have more around it than the run's chat template, or could be another row"
_ANOTHER_TRUTH = "have a row's text, but another ground truth"
_SEVERAL_TRUTHS = "have the text of several rows, and no ground truth that tells which"
_NUMBERS_AS_TEXTS = "are numbers, which may be the extra_info.index of one row or the text of another"
_SEVERAL_INDICES = "have a number that is the extra_info.index of several different rows"


class Question(NamedTuple):
    """Digests of what a row asks, system prompts aside, and of its ground truth."""

    asked: str
    truth: str


class _Truth(NamedTuple):
    """A ground truth, which may be megabytes of unit tests, by its hash."""

    digest: int
    is_plain: bool  # or else a missing one, a list or a struct, which logs spell in several ways

    @classmethod
    def of(cls, truth: object) -> "_Truth":
        # One blank cell makes pandas write a column of whole numbers as 3.0.
        spelt = re.sub(r"^(-?\d+)\.0$", r"\1", str(truth))
        return cls(hash(spelt), isinstance(truth, str | int | float))


class Found(NamedTuple):
    """What the data has of a logged prompt."""

    keys: Sequence[str] = ()  # of the rows that it is, which a log cannot tell apart
    doubt: str | None = None  # why it has none, though some row is like it


class DataFiles:
    """The distinct prompts of some verl files. The dicts are by prompt key."""

    def __init__(self, paths: Sequence[Path], prompt_key: str = "prompt", like_verl: bool = False) -> None:
        """`like_verl` makes sure of the keys that training would use, and is slower."""
        self._paths = paths
        self.prompt_key = prompt_key
        self._like_verl = like_verl
        self.sources: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.golds: dict[str, str | None] = {}
        self.files: dict[str, Path] = {}  # the first that holds the row
        self.questions: dict[str, Question] = {}
        self.alike: dict[str, list[str]] = {}  # the rows with its messages and ground truth, itself among them
        self.pooled: set[str] = set()  # the rows of which some that are `alike` differ in their media
        self._by_chat: dict[Chat, dict[_Truth, list[str]]] = defaultdict(dict)
        self._by_index: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for _, row, prompt in training_rows([path], prompt_key, like_verl=like_verl):
                self._add(row, prompt, path)
        self.pooled = {key for key, alike in self.alike.items() if alike[0] in self.pooled}

    def _add(self, row: Row, prompt: PromptIdentity, path: Path) -> None:
        key = prompt.key
        question = Question(prompt.question_digest, prompt.truth_digest)
        if key not in self.texts:
            truth = (row.get("reward_model") or {}).get("ground_truth")
            self.sources[key] = prompt.data_source or UNKNOWN_SOURCE
            self.texts[key] = text_of(row[self.prompt_key])
            self.golds[key] = gold_text(truth)
            self.files[key] = path
            self.questions[key] = question
            chat = _chat_of(row[self.prompt_key], row.get("agent_name"))
            self.alike[key] = self._by_chat[chat].setdefault(_Truth.of(truth), [])
            self.alike[key].append(key)
            if prompt.index is not None:
                self._by_index[str(prompt.index)].append(key)
        first = self.alike[key][0]
        if question.asked != self.questions[first].asked:
            self.pooled.add(first)

    def match(self, logs: Sequence[Log]) -> list[list[Found]]:
        """The rows of each prompt of each of one run's logs. They are matched together, as they share a template."""
        matcher = Matcher(list(self._by_chat))
        whole = self._by_bare_question()
        has_bare_numbers = any(chat.messages[-1].strip().isdecimal() for chat in self._by_chat if chat.messages)
        clues: list[list[Found | _Truth]] = []
        for log in logs:
            clues.append([])
            for prompt in log.prompts.prompts.index:
                row = log.row_of(prompt)
                if row.get("index") is None:
                    text: str = row["input"]
                    matcher.add(whole.get(text.strip(), text))
                    clues[-1].append(_Truth.of(row.get("gts")))
                else:
                    clues[-1].append(Found(doubt=_NUMBERS_AS_TEXTS) if has_bare_numbers else self._numbered(row))
        matches = iter(matcher.matches())
        return [self._settle(of_log, matches) for of_log in clues]

    def _by_bare_question(self) -> dict[str, str]:
        """From each question that only one chat asks to all its messages, for a table that logs the question alone."""
        chats = defaultdict(list)
        for chat in self._by_chat:
            if chat.messages:
                chats[chat.messages[-1].strip()].append(chat)
        return {text: "\n".join(found[0].messages) for text, found in chats.items() if len(found) == 1}

    def _settle(self, clues: list[Found | _Truth], matches: Iterator[Match | None]) -> list[Found]:
        """One log's rows, from each prompt's ground truth and the next of the `matches`, unless it has them already."""
        found = []
        claims: dict[str, set[object]] = defaultdict(set)
        for clue in clues:
            if isinstance(clue, Found):
                found.append(clue)
            elif (match := next(matches)) is None:
                found.append(Found())
            else:
                found.append(self._with_truth(match.chat, clue) if match.chat else Found(doubt=_ONLY_ALIKE))
                if found[-1].keys:
                    claims[found[-1].keys[0]].add((match.spelling, clue))
        contested = {key for key, prompts in claims.items() if len(prompts) > 1}
        return [Found(doubt=_ONLY_ALIKE) if each.keys and each.keys[0] in contested else each for each in found]

    def _with_truth(self, chat: Chat, logged: _Truth) -> Found:
        by_truth = self._by_chat[chat]
        if logged in by_truth:
            return Found(by_truth[logged])
        possible = [keys for truth, keys in by_truth.items() if not (truth.is_plain and logged.is_plain)]
        if len(possible) == 1:
            return Found(possible[0])
        return Found(doubt=_SEVERAL_TRUTHS if possible else _ANOTHER_TRUTH)

    def _numbered(self, row: Row) -> Found:
        """The rows of a prompt that a log gives by its `extra_info.index`."""
        keys = self._by_index.get(str(row["index"]), [])
        keys = [key for key in keys if self.sources[key] == row.get("data_source")] or keys
        if len({self.alike[key][0] for key in keys}) > 1:
            return Found(doubt=_SEVERAL_INDICES)
        return Found(keys)

    def rows(self, keys: Collection[str]) -> dict[str, Row]:
        """The whole rows of some prompts, by key. The files are read again, so that no others are ever held."""
        rows = training_rows(self._paths, self.prompt_key, like_verl=self._like_verl) if keys else ()
        return {prompt.key: row for _, row, prompt in rows if prompt.key in keys}


def write_rows(path: Path, rows: Collection[Row]) -> None:
    """Write rows of the training data as a parquet file that verl reads."""
    names = dict.fromkeys(name for row in rows for name in row)
    try:
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
    except pa.ArrowException as error:
        raise RetainError(f"The chosen rows mix types, which one parquet file cannot hold: {error}") from None
    with atomic_writer(path) as stream:
        pq.write_table(table, stream)


def _chat_of(prompt: Any, agent: object) -> Chat:
    """A row's prompt, for matching. The row's `agent` decides whether the template lists tools."""
    messages = []
    roles = []
    for turn in prompt if isinstance(prompt, list) else [prompt]:
        content = (turn.get("content") or "") if isinstance(turn, dict) else turn
        # Between two parts, a template puts a picture's tokens, white space or nothing.
        messages.append("<image>".join(map(text_of, content)) if isinstance(content, list) else text_of(content))
        roles.append(str(turn.get("role")) if isinstance(turn, dict) else "")
    return Chat(tuple(messages), (str(agent), *roles))
