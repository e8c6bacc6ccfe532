"""The report's benchmarks: the falls that it finds and estimates, and its cost on a large simulated run (Linux)."""

import json
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common.stamps import fingerprint_of, stamp
from benchmarks.report import estimates
from benchmarks.report import falls as report_falls
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.groups import update_bank
from retain_grpo.core.rewards import Rewards
from retain_grpo.data.keys import PromptIdentity
from retain_grpo.report import page
from retain_grpo.store.history_writer import History, Lengths, PromptList
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table
from retain_grpo.util.types import Ints

BENCHMARK = "report"
# The large run has `prompts` prompts over these, so that each form takes about a minute to read.
_SMALLER_BY = {"history": 1, "history_in_pairs": 4, "dumps": 4, "table": 10}
PARTS = ("falls", "estimates", "trained", *_SMALLER_BY)
_ROLLOUTS = 8
_BATCH = 2_000


def run_report(only: Sequence[str], prompts: int, epochs: int, policies: Path | None = None) -> dict[str, Any]:
    """`prompts` and `epochs` size the large run, in which one prompt in a hundred collapses in the last epoch.

    `policies` is a folder that keeps the pretrained policies of the part `trained`.
    """
    if not set(only) <= set(PARTS):
        raise RetainError(f"--only takes some of: {', '.join(PARTS)}.")
    if prompts < 100 or epochs < 2:
        raise RetainError("The large run needs --prompts of 100 or more, and --epochs of 2 or more.")
    results: dict[str, Any] = {"falls": [], "estimates": [], "costs": []}
    for part in only or PARTS:
        print(f"Measuring: {part}", file=sys.stderr)
        if part == "falls":
            results["falls"] = list(map(report_falls.measure, report_falls.SCENARIOS))
        elif part == "estimates":
            results["estimates"] += map(estimates.simulated, estimates.SIMULATIONS)
        elif part == "trained":
            from benchmarks.report.trained import trained  # the one part that needs torch

            with tempfile.TemporaryDirectory() as scratch:
                results["estimates"] += trained(policies or Path(scratch))
        else:
            size = prompts // _SMALLER_BY[part]
            results["costs"].append(_cost(part, size, epochs) | {"tenth": _cost(part, size // 10, epochs)})
    for rows in results.values():
        for row in rows:
            row |= stamp(fingerprint())
    return results


@cache
def fingerprint() -> float:
    """Of the falls that the report finds and estimates in small simulated runs."""
    halved = report_falls.Scenario("small", [0.9] * 10 + [0.45] * 10, changed=200, prompts=1000)
    falls = report_falls.measure(halved, seeds=[0])
    dip = report_falls.Scenario("small", [0.9, 0.1, 0.9, 0.9], changed=100, prompts=1000)
    dips = report_falls.measure(dip, seeds=[0])
    simulation = estimates.Simulation(epochs=4, rollouts=8, fallen=100, learn=True, prompts=1000)
    (figures,) = estimates.simulated(simulation, seeds=[0])["seeds"]
    published = ("estimated_fallen", "estimated_fallen_interval", "points_lost")
    return fingerprint_of(
        falls["found"], falls["false"], falls["found_in_pairs"], dips["found"], *map(figures.get, published)
    )


def falls_table(measured: list[dict[str, Any]]) -> Table:
    header = ["True pass rate", "Epochs", "n", "Prompts", "Truth", "Found", "In pairs", "False verdicts"]
    rows = [
        [
            row["scenario"],
            str(row["epochs"]),
            str(row["rollouts"]),
            f"{row['changed']:,} of {row['prompts']:,}",
            row["truth"] or "",
            f"{row['found'] / row['changed']:.1%}" if row["changed"] else "",
            f"{row['found_in_pairs'] / row['changed']:.1%}" if row["changed"] else "",
            f"{row['false']:.1f}, {row['false_in_pairs']:.1f}",
        ]
        for row in measured
    ]
    return Table(header, rows)


def costs_table(measured: list[dict[str, Any]]) -> Table:
    header = ["Read from", "Rollouts", "On disk", "Peak memory", "CPU time", "Page", "Time and memory, over a tenth's"]
    rows = [
        [
            row["source"].replace("_", " "),
            f"{row['rollouts']:,}",
            f"{row['input_bytes'] / 1e6:,.0f} MB",
            f"{row['peak_memory_bytes'] / 1e6:,.0f} MB",
            f"{row['cpu_seconds']:.0f} s",
            f"{row['page_bytes'] / 1e6:.1f} MB",
            ", ".join(f"{row[cost] / row['tenth'][cost]:.1f}" for cost in ("cpu_seconds", "peak_memory_bytes")),
        ]
        for row in measured
    ]
    return Table(header, rows)


def _cost(source: str, prompts: int, epochs: int) -> dict[str, Any]:
    scenario = report_falls.Scenario("large", [0.95] * (epochs - 1) + [0.0], prompts // 100, prompts, _ROLLOUTS)
    writers: dict[str, Callable[[Path, Ints], None]] = {
        "history": partial(_write_history, n=_ROLLOUTS),
        "history_in_pairs": partial(_write_history, n=2),
        "dumps": _write_dumps,
        "table": _write_table,
    }
    with tempfile.TemporaryDirectory() as name:
        run = Path(name, "run")
        run.mkdir()
        writers[source](run, scenario.sample(seed=0, in_pairs=source.endswith("pairs")))
        report = Path(name, "report.html")
        # A fresh process, whose peak memory is the report's alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = pool.submit(_measured_report, run, report).result()
        return {
            "source": source,
            "epochs": len(scenario.rates),
            "collapsed": scenario.changed,
            "input_bytes": sum(path.stat().st_size for path in run.rglob("*") if path.is_file()),
            **measured,
            "page_bytes": report.stat().st_size,
        }


def _measured_report(run: Path, output: Path) -> dict[str, Any]:
    (summary,) = page.write_report([run], output)
    # getrusage would count the peak of the process that started this one.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    figures = {name: summary[name] for name in ("prompts", "rollouts", "forgotten")}
    return figures | {"peak_memory_bytes": 1024 * int(peak_kib), "cpu_seconds": time.process_time()}


def _text(prompt: int) -> str:
    return (
        f"A shop sells {prompt} apples and {prompt % 97} pears. How many fruits is that? Put the answer in \\boxed{{}}."
    )


def _steps(successes: Ints) -> Iterator[tuple[int, list[int], Ints]]:
    """(step, its prompts, their successes), with each epoch shuffled."""
    rng = np.random.default_rng(0)
    step = 0
    for epoch in successes.T:
        order = rng.permutation(len(epoch))
        for start in range(0, len(order), _BATCH):
            step += 1
            batch = order[start : start + _BATCH]
            yield step, batch.tolist(), epoch[batch]


def _write_history(run: Path, successes: Ints, n: int) -> None:
    keys = [f"source_{prompt % 4}|{prompt}|{prompt:016x}" for prompt in range(len(successes))]
    prompts = {key: PromptIdentity(key, key.partition("|")[0], each, _text(each)) for each, key in enumerate(keys)}
    bank = PromptMemoryBank(n)
    history = History(run)
    history.begin(PromptList(prompts, prompts), [])
    for step, batch, right in _steps(successes):
        rewards = (np.arange(n) < right[:, None]).ravel()
        groups = update_bank(bank, Rewards.of([keys[prompt] for prompt in batch for _ in range(n)], rewards))
        lengths = Lengths(np.full(len(rewards), 500), cut_off=~rewards & (np.arange(len(rewards)) % 20 == 0))
        history.record(step, groups, bank.are_mastered(groups.after), np.zeros(len(batch), dtype=np.int64), lengths)
        history.flush(step)


def _write_table(run: Path, successes: Ints) -> None:
    """A parquet file for each step, with a row for each rollout."""
    for step, batch, right in _steps(successes):
        rewards = (np.arange(_ROLLOUTS) < right[:, None]).ravel().astype(float)
        texts = np.repeat(list(map(_text, batch)), _ROLLOUTS)
        table = pd.DataFrame({"step": step, "prompt": texts, "response": "Adding them gives 7.", "reward": rewards})
        table.to_parquet(run / f"{step}.parquet")


def _write_dumps(run: Path, successes: Ints) -> None:
    """As verl's V1 trainer writes them. The lines are put together as text, which is several times quicker."""
    starts = [json.dumps({"input": f"user\n{_text(prompt)}\nassistant\n"})[:-1] for prompt in range(len(successes))]
    for step, batch, right in _steps(successes):
        with (run / f"{step}.jsonl").open("w") as stream:
            for prompt, solved in zip(batch, right.tolist(), strict=True):
                truth = prompt + prompt % 97
                wrong_row, right_row = (
                    f'{starts[prompt]}, "output": "Adding them gives \\\\boxed{{{truth + 1 - score}}}.", '
                    f'"gts": "{truth}", "score": {score}.0, "step": {step}, "uid": "{step}-{prompt}'
                    for score in (0, 1)
                )
                rows = [f'{right_row if each < solved else wrong_row}_{each}_0"}}\n' for each in range(_ROLLOUTS)]
                stream.write("".join(rows))
