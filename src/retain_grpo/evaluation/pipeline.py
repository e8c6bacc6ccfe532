"""Generate, grade, and stream to disk. One batch is graded while the next is generated, and no more are in memory."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pebble.concurrent import thread
from pydantic import BaseModel
from tqdm import tqdm

from retain_grpo.evaluation.rollouts import Response, RolloutGenerator
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.store.journal import Journal, Record
from retain_grpo.store.provenance import digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.lock import Lock

FORMAT = "retain-grpo-responses"
VERSION = 2
# These change how fast samples come, and not their distribution, so a run may resume with other values.
SPEED_SETTINGS = ("batch_size", "tp", "gpu_mem", "repeatable")


@dataclass(frozen=True)
class Group:
    """The responses to one problem."""

    dataset: str
    problem: Problem
    responses: list[Response]


def graded_records(pool: GradingPool, groups: Sequence[Group]) -> Iterator[Record]:
    """Grade the groups, and yield one record for each, as the responses file holds it."""
    grades = iter(pool.grade([(group.problem, response.text) for group in groups for response in group.responses]))
    for group in groups:
        own = [next(grades) for _ in group.responses]
        yield {
            "dataset": group.dataset,
            "id": group.problem.id,
            "problem": group.problem.text,
            "ground_truth": group.problem.ground_truth,
            "data_source": group.problem.data_source,
            "extra_info": group.problem.extra_info,
            "responses": [response.text for response in group.responses],
            "tokens": [response.tokens for response in group.responses],
            "truncated": [response.truncated for response in group.responses],
            "scores": [grade.score for grade in own],
            "answers": [grade.answer for grade in own],
            "failures": [grade.failure for grade in own],
            "verdicts": [grade.verdict for grade in own],
            "successes": [grade.success for grade in own],
            "gold_is_text": any(grade.gold_is_text for grade in own),
            "judged_by": pool.judged_by(),
        }


class SavedGroup(BaseModel):
    """What grading again needs of a record that `graded_records` made."""

    dataset: str
    id: str
    problem: str
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]
    responses: list[str]
    tokens: list[int | None]
    truncated: list[bool | None]
    judged_by: dict[str, Any] = {}  # version 1 has none

    def group(self) -> Group:
        problem = Problem(self.id, self.problem, self.ground_truth, None, self.data_source, self.extra_info)
        return Group(self.dataset, problem, list(map(Response, self.responses, self.tokens, self.truncated)))


def with_opening_tag(tag: str, responses: list[Response]) -> list[Response]:
    """Start each response with the reasoning tag that its prompt left open, so that unfinished reasoning shows."""
    return [each if each.text.startswith(tag) else replace(each, text=tag + each.text) for each in responses]


class Run:
    """The sampling and grading for one output file. Read `records` to the end, write the output, and call `finish`.

    Records go to a journal as they are made. It is named after the settings, so only the same command resumes it.
    """

    def __init__(
        self, output: Path, generator: RolloutGenerator, pool: GradingPool, datasets: dict[str, list[Problem]]
    ) -> None:
        self._generator = generator
        self._pool = pool
        self._datasets = datasets
        self._responses_path = output.with_name(f"{output.stem}.responses.jsonl")
        self._lock = Lock.of_file(self._responses_path)  # a command with other settings has another journal
        settings = {name: value for name, value in asdict(generator.settings).items() if name not in SPEED_SETTINGS}
        settings |= {
            "backend": generator.backend,
            "measured_with": generator.measured_with(pool.grader.describe(), None),
            "problems": digest({name: [problem.id for problem in problems] for name, problems in datasets.items()}),
        }
        self._journal = Journal(
            output.with_name(f"{output.stem}.{digest(settings)}.partial.jsonl"), FORMAT, VERSION, settings
        )

    def records(self) -> Iterator[Record]:
        """One graded record for each problem: those of an earlier attempt, and then new ones as they are made."""
        waiting = {(name, problem.id): problem for name, problems in self._datasets.items() for problem in problems}
        total = len(waiting)
        if any(map(self._is_stale, self._journal)):
            self._journal.rewrite(self._regraded)
        if self._generator.repeatable and not all(record.get("repeatable", True) for record in self._journal):
            raise RetainError(
                f"{self._journal.path} holds earlier samples that are not repeatable. "
                "Go on from them with --no-repeatable, or delete the file."
            )
        for record in self._journal:
            if waiting.pop((record["dataset"], record["id"]), None) is not None:
                yield record
        if len(waiting) < total:
            print(f"Resuming: {total - len(waiting)} of {total} problems are done.", file=sys.stderr)
        if waiting:
            bar = tqdm(total=total, initial=total - len(waiting), desc="Sampling", unit="problem")
            with bar, self._generator.running():
                yield from self._sampled([(name, problem) for (name, _), problem in waiting.items()], bar)

    def _sampled(self, queue: list[tuple[str, Problem]], bar: tqdm) -> Iterator[Record]:
        """Records of the (dataset, problem) pairs. A thread grades and saves each batch while the next is drawn."""
        size = self._generator.settings.batch_size
        grading: Future[list[Record]] = Future()
        grading.set_result([])
        try:
            for start in range(0, len(queue), size):
                names, problems = zip(*queue[start : start + size], strict=True)
                tags = map(self._generator.tag_left_open, problems)
                responses = map(with_opening_tag, tags, self._generator.generate(problems))
                groups = list(map(Group, names, problems, responses))
                bar.update(len(groups))
                earlier = grading.result()
                grading = thread(self._grade_and_save)(groups)
                yield from earlier
            yield from grading.result()
        except (Exception, KeyboardInterrupt, SystemExit):
            # Keep the batch that was already generated. The thread is a daemon, so a second Ctrl-C ends the wait.
            wait([grading])
            raise

    def _grade_and_save(self, groups: list[Group]) -> list[Record]:
        records = [each | {"repeatable": self._generator.repeatable} for each in graded_records(self._pool, groups)]
        self._journal.append(records)
        return records

    def _is_stale(self, record: Record) -> bool:
        """Whether to grade a record again: it was judged by other rules, or has failures whose cause may be gone."""
        return any(record["failures"]) or record.get("judged_by") != self._pool.judged_by()

    def _regraded(self, record: Record) -> Record:
        if not self._is_stale(record):
            return record
        return record | next(graded_records(self._pool, [SavedGroup(**record).group()]))

    def finish(self) -> None:
        """Turn the journal into the responses file. Call this once the output is written."""
        self._journal.path.replace(self._responses_path)
        self._journal.close()
        self._lock.release()
