"""Regenerates the tables and the picture across stages, for the docs and the paper. Run it from the root."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from publish_results import publish_tables
from retain_grpo.bench.stages import tables as summary
from retain_grpo.bench.stages.results import Arm, Record, arms, pairs, read_results
from retain_grpo.bench.stages.tasks import PAIRS
from retain_grpo.util.files import atomic_writer, read_json
from retain_grpo.util.table import Table

RESULTS = "results/stages.json"
THROUGH_MAIN_PPO = "results/training_stages.json"
PAGE = "docs/benchmark-stages.md"
PICTURE = "docs/images/stages.png"
_COLOURS = {"grpo": "black", "mixing": "#e69f00", "kl": "#cc79a7", "rehearsal": "#009e73", "anchors": "#0072b2"}


def tables(root: Path) -> dict[str, Table]:
    """By the name of their block in the page."""
    through_main_ppo = read_json(root / THROUGH_MAIN_PPO)
    current = {"training_stages": summary.outcome_table(through_main_ppo, *pairs(through_main_ppo))}
    results = read_results(root / RESULTS)
    for pair in pairs(results):
        current[pair] = summary.outcome_table(results, pair)
        current[f"{pair}_cost"] = summary.cost_table(results, pair)
    return current


def picture(results: Record) -> Figure:
    """A row for each pair: the pass rate on stage 1's task, then on stage 2's, over the steps of both stages."""
    shown = pairs(results)
    figure = Figure(figsize=(9, 3.2 * len(shown)), layout="constrained")
    for pair, (left, right) in zip(shown, figure.subplots(len(shown), 2, squeeze=False), strict=True):
        by_label = arms(results, pair)
        _draw_curves(left, by_label, "first", f"Stage 1's task: {PAIRS[pair].first}")
        _draw_curves(right, by_label, "second", f"Stage 2's task: {PAIRS[pair].second}")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    return figure


def _draw_curves(axes: Axes, by_label: dict[str, Arm], task: str, title: str) -> None:
    """Lines are means over the seeds, and bands run from the lowest seed to the highest."""

    def draw(arm: Arm, first_step: int, colour: str | None) -> None:
        steps = first_step + arm.curve("step")[0]
        rates = 100 * arm.curve(task)
        (line,) = axes.plot(steps, rates.mean(axis=0), ".-", color=colour, label=arm.label)
        axes.fill_between(steps, rates.min(axis=0), rates.max(axis=0), color=line.get_color(), alpha=0.08, linewidth=0)

    first_stages = next(iter(by_label.values())).first_stages
    shared = Arm("stage 1 (grpo)", first_stages, first_stages)
    switch = shared.curve("step")[0, -1]
    draw(shared, 0, "grey")
    for arm in by_label.values():
        draw(arm, switch, _COLOURS.get(arm.label))
    axes.axvline(switch, color="grey", linestyle=":", linewidth=1)
    axes.set(title=title, xlabel=f"step (stage 2 starts at {switch})", ylabel="pass rate (%)")
    axes.set_xticks(np.linspace(0, 2 * switch, 5))
    axes.spines[["top", "right"]].set_visible(False)


def main(root: Path) -> None:
    publish_tables(root, tables(root), PAGE)
    with atomic_writer(root / PICTURE) as stream:
        picture(read_results(root / RESULTS)).savefig(stream, format="png", dpi=110)


if __name__ == "__main__":
    main(Path.cwd())
