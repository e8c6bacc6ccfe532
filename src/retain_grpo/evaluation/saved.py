"""Responses that were generated earlier: by `eval`, by verl, or by another tool."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retain_grpo.evaluation import pipeline
from retain_grpo.evaluation.pipeline import Group, with_opening_tag
from retain_grpo.evaluation.rollouts import Response
from retain_grpo.grading.reasoning import tag_left_open
from retain_grpo.tables.cells import DELIMITER, Row, folded
from retain_grpo.tables.columns import QUESTION_COLUMNS, ColumnSettings
from retain_grpo.tables.problem_reader import ProblemReader
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format
from retain_grpo.util.literals import structure_in


class SavedResponses:
    """Each iteration reads the file again, so that its texts are never all in memory.

    Of more than `n` responses to a problem, the first `n` count. `data_source` is for rows that have none.
    With `for_our_grader`, a reasoning tag that a prompt left open is put at the start of its responses, and an
    option may be named by its letter or its text. A reward function gets the responses as they were saved.
    """

    def __init__(
        self, path: Path, columns: ColumnSettings, n: int | None, data_source: str, for_our_grader: bool
    ) -> None:
        self.path = path
        self.n = n
        self.reader = ProblemReader(path, columns, has_responses=True, accepts_option_text=for_our_grader)
        self.judged_by: dict[str, Any] | None = None  # in a file of ours, once it has been read
        self._columns = columns
        self._data_source = data_source
        self._restores_tags = for_our_grader

    def __iter__(self) -> Iterator[Group]:
        taken: Counter[tuple[str, str]] = Counter()
        for group in self._groups():
            key = (group.dataset, group.problem.id)
            responses = group.responses[: None if self.n is None else self.n - taken[key]]
            taken[key] += len(responses)
            yield Group(group.dataset, group.problem.with_default_source(self._data_source), responses)

    def _groups(self) -> Iterator[Group]:
        is_ours = False
        for place, raw in self.reader.rows():
            if raw.get("format") == pipeline.FORMAT:
                check_format(raw, pipeline.FORMAT, pipeline.VERSION, self.path)
                if self._columns != ColumnSettings():
                    raise RetainError(f"{self.path} was written by `eval`, so it has no columns to choose.")
                is_ours = True
            elif is_ours:
                yield self._own_group(place, raw)
            elif not ("gts" in raw and str(raw.get("uid")).startswith("pad")):  # verl pads a batch with such rows
                yield self._foreign_group(place, raw)

    def _own_group(self, place: str, record: Row) -> Group:
        self.judged_by = record.get("judged_by")
        try:
            return pipeline.group_of(record)
        except KeyError as error:
            raise RetainError(f"{place}: the field {error} is missing.") from None

    def _foreign_group(self, place: str, raw: Row) -> Group:
        row = folded(raw)
        column = next((name for name in self._columns.responses if name in row), None)
        if column is None:
            raise RetainError(
                f"{place}: missing a column named one of {', '.join(self._columns.responses)}. "
                "Choose one with --response_column."
            )
        texts = _texts_in(row[column], is_csv=DELIMITER in raw)
        if not texts:
            raise RetainError(f"{place}: the column `{column}` must be a text, or a list of one or more texts.")
        problem = self.reader.problem(place, raw, column)
        responses = list(map(Response, texts))
        if self._restores_tags:
            # A file may hold the bare question in one column, and the prompt that the model saw in another.
            prompts = [problem.text, *(row[name] for name in QUESTION_COLUMNS if isinstance(row.get(name), str))]
            responses = with_opening_tag(max(map(tag_left_open, prompts)), responses)
        return Group(self.path.stem, problem, responses)


def _texts_in(cell: Any, is_csv: bool) -> list[str] | None:
    if is_csv:
        listed = structure_in(cell)
        is_a_list = isinstance(listed, list) and all(isinstance(text, str) for text in listed)
        return listed if is_a_list else [cell or ""]
    texts = [cell] if isinstance(cell, str) else cell
    return texts if isinstance(texts, list) and all(isinstance(text, str) for text in texts) else None
