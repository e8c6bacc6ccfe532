"""Retention results as tables. The terminal, the docs and the paper all show these."""

from collections.abc import Callable, Sequence

import numpy as np

from retain_grpo.bench.common.arms import Arm
from retain_grpo.bench.common.summary import points
from retain_grpo.util.table import Table

Cell = Callable[[Arm, Arm], str]  # from an arm and the baseline; empty if the figure was not measured


def _mean(figure: str, style: str, scale: float = 1) -> Cell:
    return lambda arm, _: f"{scale * arm.mean(figure):{style}}" if arm.has(figure) else ""


def _gain(figure: str) -> Cell:
    return lambda arm, baseline: points(arm.gains(baseline, figure)) if _comparable(arm, baseline, figure) else ""


def _gain_at_equal_time(arm: Arm, baseline: Arm) -> str:
    return points(arm.gains_at_equal_time(baseline)) if _comparable(arm, baseline, "seconds") else ""


def _share_to_match(cost: str) -> Cell:
    def cell(arm: Arm, baseline: Arm) -> str:
        if not _comparable(arm, baseline, "seconds"):
            return ""
        share = np.median(arm.shares_to_match(baseline, cost))
        return f"{share:.0%}" if np.isfinite(share) else "never"

    return cell


def _comparable(arm: Arm, baseline: Arm, figure: str) -> bool:
    return arm != baseline and arm.has(figure) and baseline.has(figure) and bool(arm.pairs(baseline))


def _table(arms: Sequence[Arm], baseline: Arm, columns: list[tuple[str, Cell]]) -> Table:
    """A column that no arm has a figure for is left out. Seeds are counted where the arms differ in them."""
    columns = [(title, cell) for title, cell in columns if any(cell(arm, baseline) for arm in arms)]
    if any(arm.runs.keys() != baseline.runs.keys() for arm in arms):
        columns.insert(0, ("Seeds", lambda arm, _: str(len(arm.runs))))
    rows = [[arm.label, f"{arm.lr:g}", *(cell(arm, baseline) for _, cell in columns)] for arm in arms]
    return Table(["Method", "lr", *(title for title, _ in columns)], rows)


def accuracy_table(arms: Sequence[Arm], baseline: Arm) -> Table:
    """What each arm learnt and lost. Gains are paired by seed."""
    columns = [
        ("pass@1", _mean("pass_at_1", ".1f", 100)),
        ("Gain", _gain("pass_at_1")),
        ("pass@8", _mean("pass_at_8", ".1f", 100)),
        ("Held out", _mean("heldout_pass_at_1", ".1f", 100)),
        ("Gain", _gain("heldout_pass_at_1")),
        ("Mastered", _mean("mastered", ".0f")),
        ("Lapsed", _mean("lapsed", ".0f")),
        ("Per mastered", lambda arm, _: f"{arm.lapse_rate:.3f}"),
        ("Forgotten", _mean("forgotten", ".0f")),
        ("Entropy", _mean("entropy", ".2f")),
    ]
    if any(arm.mean("diversity") > 1.01 for arm in arms):
        columns.append(("Diversity", _mean("diversity", ".2f")))
    return _table(arms, baseline, columns)


def cost_table(arms: Sequence[Arm], baseline: Arm) -> Table:
    """What each arm spent besides its rollouts, and what is left of its gain when time is the budget.

    The last columns are the median share of the baseline's costs that it took to match the baseline's final pass@1.
    """
    columns = [
        ("Trained tokens (M)", _mean("trained_tokens", ".2f", 1e-6)),
        ("With advantage (M)", _mean("tokens_with_advantage", ".2f", 1e-6)),
        ("Time (s)", _mean("seconds", ".1f")),
        ("Gain at equal time", _gain_at_equal_time),
        ("Time to match", _share_to_match("seconds")),
        ("Tokens to match", _share_to_match("trained_tokens")),
        ("Rollouts to match", _share_to_match("rollouts")),
    ]
    return _table(arms, baseline, columns)
