"""Responses that were generated earlier: by `eval`, by verl, or by another tool."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retain_grpo.evaluation import pipeline
from retain_grpo.evaluation.pipeline import Group, with_opening_tag
from retain_grpo.evaluation.rollouts import Response
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.reasoning import tag_left_open
from retain_grpo.runs.dump_file import is_padding
from retain_grpo.store.journal import changed_lines
from retain_grpo.tables.cells import DELIMITER, Row, errors_at, folded
from retain_grpo.tables.columns import QUESTION_COLUMNS, ColumnSettings, first_column, found_columns
from retain_grpo.tables.problem_reader import ProblemReader
from retain_grpo.tables.response_cells import SavedText, responses_in
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format


class SavedResponses:
    """A file of responses, as groups. Each iteration reads it again, so that its texts are never all in memory.

    `name` is the dataset's, unless the file is one of ours. Of more than `n` responses to a problem, the first `n`
    count. `data_source` is for rows that have none.
    With `for_our_grader`, a reasoning tag that a prompt left open is put at the start of its responses, and an
    option may be named by its letter or its text. A reward function gets the responses as they were saved.
    """

    def __init__(
        self, path: Path, name: str, columns: ColumnSettings, n: int | None, data_source: str, for_our_grader: bool
    ) -> None:
        self.path = path
        self.n = n
        self.rows = 0  # this and the digest of the responses are set by `survey`
        self.digest = ""
        self._name = name
        self._reader = ProblemReader(path, columns, has_responses=True, for_our_grader=for_our_grader)
        self._judged_by: dict[str, Any] = {}  # in a file of ours, once it has been read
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

    def survey(self, judged_by: dict[str, Any]) -> tuple[dict[str, list[Problem]], int]:
        """Read the file through, and warn of what is amiss. `judged_by` is how it will be judged now.

        Returns each dataset's problems, and the fewest responses that any problem has.
        """
        datasets: dict[str, dict[str, Problem]] = defaultdict(dict)
        counts: Counter[tuple[str, str]] = Counter()
        texts = hashlib.blake2b(digest_size=6)
        for group in self:
            self.rows += 1
            texts.update(ascii([response.text for response in group.responses]).encode())
            datasets[group.dataset][group.problem.id] = group.problem
            counts[group.dataset, group.problem.id] += len(group.responses)
        self.digest = texts.hexdigest()
        if not counts:
            raise RetainError(f"{self.path} holds no responses.")
        self._reader.warn()
        wanted = self.n or max(counts.values())
        if short := sum(count < wanted for count in counts.values()):
            warn(f"{short} problems have fewer than {wanted} responses. Each is scored on those that it has.")
        earlier = self._judged_by
        if earlier and (lines := changed_lines(self.path)):
            edits = f"{len(lines)} lines such as line {lines[0]}"
            warn(f"{self.path} was edited or damaged after it was written, in {edits}.")
        if changed := [name for name, value in judged_by.items() if earlier.get(name, value) != value]:
            changes = ", ".join(f"{name} was {earlier[name]} and is {judged_by[name]}" for name in changed)
            warn(f"{self.path} is judged again, and not as it was when it was saved: {changes}.")
        return {name: list(by_id.values()) for name, by_id in datasets.items()}, min(counts.values())

    def _groups(self) -> Iterator[Group]:
        is_ours = False
        for place, raw in self._reader.rows():
            with errors_at(place):
                if raw.get("format") == pipeline.FORMAT:
                    check_format(raw, pipeline.FORMAT, pipeline.VERSION, self.path)
                    if self._columns != ColumnSettings():
                        raise RetainError("this file was written by `eval`, so it has no columns to choose.")
                    is_ours = True
                elif is_ours:
                    saved = pipeline.SavedGroup.model_validate(raw)
                    self._judged_by = saved.judged_by
                    yield saved.group()
                elif not ("gts" in raw and is_padding(raw)):
                    yield self._foreign_group(raw)

    def _foreign_group(self, raw: Row) -> Group:
        row = folded(raw)
        column = first_column(row, self._columns.responses, "--response_column", may_be_empty=True)
        cell = row[column] or "" if DELIMITER in raw else row[column]
        # A line of verl's dumps is one response, even if that response is a list in JSON.
        texts = [SavedText(cell)] if "gts" in raw and isinstance(cell, str) else responses_in(cell)
        if not texts:
            raise RetainError(
                f"the column `{column}` must be a text, or a list of one or more texts. {found_columns(row)} "
                "Choose one with --response_column."
            )
        responses = [Response(each.text, truncated=each.truncated) for each in texts]
        problem = self._reader.problem(raw, column)
        if self._restores_tags:
            # A file may hold the bare question in one column, and the prompt that the model saw in another.
            prompts = [problem.text, *(row[name] for name in QUESTION_COLUMNS if isinstance(row.get(name), str))]
            responses = with_opening_tag(max(map(tag_left_open, prompts)), responses)
        return Group(self._name, problem, responses)
