"""pass@k of a model on datasets, or of saved responses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from retain_grpo.evaluation.metrics import DatasetMetrics
from retain_grpo.evaluation.pipeline import Record, Run, graded_records
from retain_grpo.evaluation.rollouts import GenerationSettings, RolloutGenerator
from retain_grpo.evaluation.saved import SavedResponses
from retain_grpo.grading.gold_check import failing_golds, refuse_failing
from retain_grpo.grading.graders import MATH_VERIFY
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.success_check import with_success_check
from retain_grpo.grading.workers import GradingPool
from retain_grpo.runs.evaluation_file import FORMAT, VERSION, checksum
from retain_grpo.store.journal import changed_lines
from retain_grpo.util.console import show_first_problem, warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import write_json

_MOST_UNANSWERED = 0.1
_ROWS_AT_ONCE = 64


def evaluate_model(
    settings: GenerationSettings,
    paths: dict[str, Path],
    datasets: dict[str, list[Problem]],
    ks: Sequence[int],
    pool: GradingPool,
    output: Path | None,
    check_gold: bool,
) -> dict[str, Any]:
    """Sample, grade and save. `datasets` holds the problems that were read from `paths`."""
    ks = checked_ks(ks, settings.n, f"--n is {settings.n}")
    generator = RolloutGenerator(settings, keeps_reasoning_tags=pool.grader.source == MATH_VERIFY)
    for name, problems in datasets.items():
        show_first_problem(name, generator.rendered_prompt(problems[0]), problems[0].ground_truth)
        pool.check_sources(problems, name)
        if check_gold:
            refuse_failing(name, failing_golds(pool, problems), len(problems))
        if overlong := generator.overlong(problems):
            raise RetainError(
                f"{name}: {len(overlong)} prompts fill the context of {generator.context} tokens, such as "
                f"{overlong[0].text[:60]!r}. Remove them, or cut prompts with --max_prompt_length."
            )
    output = output or Path("evaluation.json")
    run = Run(output, generator, pool, datasets)
    described = asdict(settings) | {
        "model": generator.measured_with(pool.grader.describe(), None)["model"],
        "backend": generator.backend,
        "repeatable": generator.repeatable,
        "context": generator.limiting_context,
        "datasets": {name: str(path) for name, path in paths.items()},
    }
    results = _results(run.records(), ks, pool, described)
    write_json(output, results)
    run.finish()
    return results


def evaluate_saved(
    saved: SavedResponses, ks: Sequence[int], pool: GradingPool, output: Path | None, check_gold: bool
) -> dict[str, Any]:
    """Grade responses that were generated earlier. Rows that repeat a problem are pooled."""
    path = saved.path
    datasets: dict[str, dict[str, Problem]] = defaultdict(dict)
    present: Counter[tuple[str, str]] = Counter()
    for group in saved:
        datasets[group.dataset][group.problem.id] = group.problem
        present[group.dataset, group.problem.id] += len(group.responses)
    saved.reader.warn()
    if saved.judged_by and (lines := changed_lines(path)):
        warn(f"{path} was edited or damaged after it was written, in {len(lines)} lines such as line {lines[0]}.")
    if not present:
        raise RetainError(f"{path} holds no responses.")
    fewest = min(present.values())
    ks = checked_ks(ks, fewest, f"{path} has only {fewest} of some problems")
    wanted = saved.n or max(present.values())
    if short := sum(count < wanted for count in present.values()):
        warn(f"{short} problems have fewer than {wanted} responses. Each is scored on those that it has.")
    _warn_of_another_rule(saved, pool)
    failing = {}
    for name, by_id in datasets.items():
        problems = list(by_id.values())
        show_first_problem(name, problems[0].transcript(), problems[0].ground_truth)
        pool.check_sources(problems, name)
        failing[name] = failing_golds(pool, problems) if check_gold else {}
        if pool.grader.source == MATH_VERIFY:
            refuse_failing(name, failing[name], len(problems))
    groups = iter(saved)
    batches = iter(lambda: list(islice(groups, _ROWS_AT_ONCE)), [])
    records = (record for batch in batches for record in graded_records(pool, batch))
    described = {"generations": str(path), "n": saved.n}
    results = _results(tqdm(records, desc="Grading", unit="row"), ks, pool, described)
    for name, dataset in results["datasets"].items():
        solved = {problem["id"] for problem in dataset["per_problem"] if problem["c"]}
        refuse_failing(name, failing[name], dataset["n_problems"], solved)
    if output:
        write_json(output, results)
    return results


def checked_ks(ks: Sequence[int], n: int, reason: str) -> list[int]:
    """The values of k to report, given `n` samples of each problem. `reason` says where `n` comes from."""
    if ks and max(ks) > n:
        raise RetainError(f"pass@{max(ks)} needs {max(ks)} samples of each problem, and {reason}. Lower --k.")
    if ks and min(ks) < 1:
        raise RetainError("--k must be at least 1.")
    return sorted(set(ks) or {n, *(2**power for power in range(n.bit_length()))})


def _warn_of_another_rule(saved: SavedResponses, pool: GradingPool) -> None:
    earlier = saved.judged_by if isinstance(saved.judged_by, dict) else {}
    changes = [
        f"{name} was {earlier[name]} and is {value}"
        for name, value in pool.judged_by().items()
        if earlier.get(name, value) != value
    ]
    if changes:
        warn(f"{saved.path} is judged again, and not as it was when it was saved: {', '.join(changes)}.")


def _results(records: Iterable[Record], ks: list[int], pool: GradingPool, settings: dict[str, Any]) -> dict[str, Any]:
    metrics: dict[str, DatasetMetrics] = defaultdict(DatasetMetrics)
    for record in with_success_check(records, pool):
        metrics[record["dataset"]].add(record)
    datasets = {name: each.summary(ks) for name, each in metrics.items()}
    for name, dataset in datasets.items():
        _check_outcomes(name, dataset, metrics[name].first_error)
    settings |= {"k": ks, "grader": pool.grader.describe(), "grader_timeout": pool.timeout, **pool.judged_by()}
    results = {"settings": settings, "datasets": datasets}
    return {"format": FORMAT, "version": VERSION, "sha256": checksum(results), **results}


def _check_outcomes(name: str, dataset: dict[str, Any], first_error: str | None) -> None:
    """Name whatever lowered the score without being a wrong answer."""
    counts = dataset["responses"]
    if counts["grader_errors"] == counts["total"]:
        raise RetainError(f"{name}: the grader failed on every response, such as with {first_error}.")
    if counts["timeouts"] or counts["grader_errors"]:
        example = f" (such as {first_error})" if first_error else ""
        warn(
            f"{name}: {counts['timeouts']} time-outs and {counts['grader_errors']} grader errors{example} "
            "do not count as right, so pass@k may be too low."
        )
    unanswered = counts["no_answer"] / counts["total"]
    if unanswered > _MOST_UNANSWERED:
        warn(
            f"{name}: {unanswered:.0%} of the responses have no answer to extract, and count as wrong. If their "
            "reasoning is cut short, raise --max_tokens. Otherwise ask for the form that the grader reads."
        )
    text_golds = list(dataset["golds_compared_as_text"].values())
    if text_golds:
        warn(
            f"{name}: {len(text_golds)} gold answers cannot be read as mathematics, so only their own spelling is "
            f"right and pass@k may be too low. They include {' | '.join(gold[:60] for gold in text_golds[:3])}"
        )
