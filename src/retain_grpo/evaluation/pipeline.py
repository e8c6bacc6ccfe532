"""Generate, grade, and stream to disk. One batch is graded while the next is generated, and no more are in memory."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pebble.concurrent import thread
from tqdm import tqdm

from retain_grpo.evaluation.rollouts import Response, RolloutGenerator
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.store.journal import Journal
from retain_grpo.store.provenance import digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.lock import Lock

FORMAT = "retain-grpo-responses"
VERSION = 2
Record = dict[str, Any]
# These change how fast samples come, and not their distribution, so a run may resume with other values.
SPEED_SETTINGS = ("batch_size", "tp", "gpu_mem", "repeatable")


@dataclass(frozen=True)
class Group:
    """The responses to one problem."""

    dataset: str
    problem: Problem
    responses: list[Response]


def graded_records(pool: GradingPool, groups: Sequence[Group]) -> Iterator[Record]:
    """One record for each group, as the responses file holds it."""
    grades = iter(pool.grade([(group.problem, response.text) for group in groups for response in group.responses]))
    for group in groups:
        problem = group.problem
        responses = group.responses
        own = [next(grades) for _ in responses]
        yield {
            "dataset": group.dataset,
            "id": problem.id,
            "problem": problem.text,
            "ground_truth": problem.ground_truth,
            "data_source": problem.data_source,
            "extra_info": problem.extra_info,
            "responses": [response.text for response in responses],
            "tokens": [response.tokens for response in responses],
            "truncated": [response.truncated for response in responses],
            "scores": [grade.score for grade in own],
            "answers": [grade.answer for grade in own],
            "failures": [grade.failure for grade in own],
            "verdicts": [grade.verdict for grade in own],
            "successes": [grade.success for grade in own],
            "gold_is_text": any(grade.gold_is_text for grade in own),
            "judged_by": pool.judged_by(),
        }


def group_of(record: Record) -> Group:
    """The inverse of `graded_records`."""
    problem = Problem(
        record["id"], record["problem"], record["ground_truth"], None, record["data_source"], record["extra_info"]
    )
    responses = list(map(Response, record["responses"], record["tokens"], record["truncated"]))
    return Group(record["dataset"], problem, responses)


def with_opening_tag(tag: str, responses: list[Response]) -> list[Response]:
    """Start each response with the reasoning tag that its prompt left open, so that unfinished reasoning shows."""
    return [each if each.text.startswith(tag) else replace(each, text=tag + each.text) for each in responses]


class Run:
    """Work toward one output file. Its journal is named after the settings, so only the same command resumes it."""

    def __init__(
        self, output: Path, generator: RolloutGenerator, pool: GradingPool, datasets: dict[str, list[Problem]]
    ) -> None:
        self._generator = generator
        self._pool = pool
        self._datasets = datasets
        self.responses_path = output.with_name(f"{output.stem}.responses.jsonl")
        self._lock = Lock.of_file(self.responses_path)  # a command with other settings has another journal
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
        """Those of an earlier attempt, and then new ones as they are made."""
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
        if not waiting:
            return
        queue = [(name, problem) for (name, _), problem in waiting.items()]
        with (
            self._generator.running(),
            tqdm(total=total, initial=total - len(queue), desc="Sampling", unit="problem") as bar,
        ):
            yield from self._graded(self._generated(queue, bar))

    def _generated(self, queue: list[tuple[str, Problem]], bar: tqdm) -> Iterator[list[Group]]:
        size = self._generator.settings.batch_size
        for batch in (queue[start : start + size] for start in range(0, len(queue), size)):
            responses = self._generator.generate([problem for _, problem in batch])
            bar.update(len(batch))
            yield [
                Group(name, problem, with_opening_tag(self._generator.tag_left_open(problem), group))
                for (name, problem), group in zip(batch, responses, strict=True)
            ]

    def _graded(self, batches: Iterator[list[Group]]) -> Iterator[Record]:
        """A thread grades and saves each batch while this one draws the next from `batches`."""
        grading: Future[list[Record]] = Future()
        grading.set_result([])
        try:
            for groups in batches:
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
        """An earlier attempt may have judged by other rules, and the cause of its failures may be gone."""
        return any(record["failures"]) or record.get("judged_by") != self._pool.judged_by()

    def _regraded(self, record: Record) -> Record:
        return record | next(graded_records(self._pool, [group_of(record)])) if self._is_stale(record) else record

    def finish(self) -> None:
        """Call once the output is written."""
        self._journal.path.replace(self.responses_path)
        self._journal.close()
        self._lock.release()
