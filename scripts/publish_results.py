"""Regenerates every table and plot of the docs and the paper from results/. Run it from the repository's root."""

import re
import sys
from collections.abc import Container
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from retain_grpo.bench.common import summary
from retain_grpo.bench.common.arms import Arm, arms_of, by_label, default_baseline
from retain_grpo.bench.common.methods import METHODS
from retain_grpo.bench.common.results import read_results
from retain_grpo.bench.common.summary import Run, points
from retain_grpo.bench.report import run as report
from retain_grpo.bench.retention.rate_search import default_rates, grids_to_extend
from retain_grpo.bench.retention.tables import accuracy_table, cost_table
from retain_grpo.bench.retention.tasks import TASKS
from retain_grpo.bench.training import one_stage as training
from retain_grpo.util.files import read_json, write_json, write_text
from retain_grpo.util.table import Table

PLOTTED = ("anchor", "grpo", "retain", "grpo_retain", "rlep", "exgrpo", "dr_grpo", "dapo", "spo", "greso", "ema_grpo")
SEARCH_SEEDS = (100, 101)  # those that every method has
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _runs(root: Path, pattern: str) -> list[Run]:
    return [run for path in sorted(root.glob(f"results/{pattern}.json")) for run in read_json(path)["runs"]]


def retention_arms(root: Path, *names: str, seeds: Container[int] | None = None) -> list[Arm]:
    """The runs of these results files together, in the order of `METHODS`. `seeds` keeps only some."""
    runs = [run for name in names for run in read_results(root / f"results/{name}.json").runs]
    runs = [run for run in runs if seeds is None or run["seed"] in seeds]
    return arms_of(sorted(runs, key=lambda run: (list(METHODS).index(run["method"]), -run["n"])))


def best_rates(root: Path) -> dict[str, dict[str, float]]:
    return {task: default_rates(task, retention_arms(root, f"search_{task}")) for task in TASKS}


def _headline(reported: dict[str, list[Arm]]) -> Table:
    rows = []
    for task, arms in reported.items():
        grpo = default_baseline(arms)
        for arm in arms:
            if arm.label in ("anchor", "retain"):
                gains = [points(arm.gains(grpo, figure)) for figure in ("pass_at_1", "heldout_pass_at_1")]
                lapses = [f"{each.lapse_rate:.3f}" for each in (arm, grpo)]
                rows.append([task, f"+preset={arm.label}", *gains, *lapses])
    return Table(["Task", "Method", "pass@1", "Held out", "Lapses per mastered prompt", "GRPO's"], rows)


def _retention_tables(root: Path) -> dict[str, Table]:
    reported = {task: retention_arms(root, f"retention_{task}") for task in TASKS}
    current = {"headline": _headline(reported)}
    for task, arms in reported.items():
        current[task] = accuracy_table(arms, default_baseline(arms))
    for task, baseline in (("addition", "grpo_no_skip"), ("long_addition", "grpo")):
        timed = [arm for arm in reported[task] if arm.has("seconds")]
        current[f"cost_{task}"] = cost_table(timed, by_label(timed)[baseline][0])
    sweep = by_label(retention_arms(root, "rates_addition", "retention_addition"))
    swept = [arm for rates in sweep.values() if len(rates) > 1 for arm in rates]
    current["rates"] = accuracy_table(swept, default_baseline(reported["addition"]))
    ablations = retention_arms(root, "ablation_addition")
    current["ablation"] = accuracy_table(ablations, default_baseline(ablations))
    return current


def tables(root: Path) -> dict[str, Table]:
    of_report = read_json(root / "results/report.json")
    return {
        **_retention_tables(root),
        "training_addition": training.training_table(_runs(root, "training_addition")),
        "baseline": summary.baseline_table(read_json(root / "results/baseline.json")),
        "report_falls": report.falls_table(of_report["falls"]),
        "report_costs": report.costs_table(of_report["costs"]),
        "speed": summary.speed_table(read_json(root / "results/speed.json"), with_targets=False),
    }


def with_tables(page: str, current: dict[str, Table]) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{current[block[2]].as_markdown()}\n{block[3]}", page)


def publish_tables(root: Path, current: dict[str, Table], *pages: str) -> None:
    """Write the tables into their blocks of the pages, and as LaTeX where the paper reads them."""
    for page in pages:
        write_text(root / page, with_tables((root / page).read_text(encoding="utf-8"), current))
    for name, table in current.items():
        write_text(root / f"build/tables/{name}.tex", table.as_latex() + "\n")


def _plot_curves(axes: Axes, arms: list[Arm], title: str) -> None:
    """A line for each method, through its learning rates."""
    for name, rates in by_label(arms).items():
        if name in PLOTTED:
            place = PLOTTED.index(name)
            spots = [(arm.lapse_rate, 100 * arm.mean("pass_at_1")) for arm in rates]
            colour = "black" if name == "anchor" else f"C{place - 1}"
            axes.plot(*zip(*spots, strict=True), color=colour, marker="oosD^v<>PX*"[place], markersize=4, label=name)
    axes.set_xscale("function", functions=(lambda rate: rate.clip(0) ** 0.5, lambda root: root**2))
    axes.set(title=title, xlim=(0, 1), xticks=[0, 0.01, 0.05, 0.1, 0.2, 0.5, 1])
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.spines[["top", "right"]].set_visible(False)


def _frontier(root: Path) -> Figure:
    panels = {
        "addition, 8 reported seeds": retention_arms(root, "rates_addition", "retention_addition"),
        "long_addition, 2 search seeds": retention_arms(root, "search_long_addition", seeds=SEARCH_SEEDS),
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, arms) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        _plot_curves(axes, arms, title)
    figure.axes[0].set(ylabel="final pass@1 (%)", ylim=(48, 95))
    figure.supxlabel("lapses per mastered prompt (square-root scale)", fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def main(root: Path, rates_only: bool) -> None:
    write_json(root / "src/retain_grpo/bench/retention/tuned_rates.json", best_rates(root))
    for task in TASKS:
        for method in grids_to_extend(task, retention_arms(root, f"search_{task}")):
            print(f"On {task}, the default rate of {method} lies on the edge of its grid.", file=sys.stderr)
    if rates_only:
        return
    publish_tables(root, tables(root), "README.md", "docs/benchmarks.md", "docs/report.md")
    figure = _frontier(root)
    figure.savefig(root / "docs/images/accuracy_against_lapses.png", dpi=130)
    figure.savefig(root / "build/tables/frontier.pdf")


if __name__ == "__main__":
    main(Path.cwd(), rates_only="--rates-only" in sys.argv)
