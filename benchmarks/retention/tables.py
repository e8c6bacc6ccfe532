"""Retention results as tables, and the rule that picks learning rates. The terminal, docs and paper all show these."""

from collections.abc import Sequence

import numpy as np

from benchmarks.common.arms import Arm, Column, by_label, gain_in, mean_of, points, table_of
from benchmarks.common.recipe import name_with_n
from benchmarks.common.results import Record
from retain_grpo.core.costs import FORWARD_COST
from retain_grpo.util.table import Table

_TIE = 0.005  # in held-out pass@1. Four seeds cannot tell rates apart by less


def lapse_rate(arm: Arm) -> float:
    """Lapses per mastered prompt, pooled over the seeds."""
    return arm.mean("lapsed") / (arm.mean("mastered") or 1)


def stock_compute(run: Record) -> float:
    """What the run's rollouts would cost in stock verl, which trains on every one."""
    return run["rollouts"] * (1 + FORWARD_COST * bool(run["settings"].get("kl_loss_coef")))


def cost_to_match(arm: Arm, baseline: Arm) -> float:
    """What the arm spent until its mean held-out curve reached the baseline's end, over stock verl's whole cost.

    It is interpolated between epochs, and infinite for an arm that never got there.
    """
    pairs = arm.pairs(baseline)
    goal = np.mean([rival["heldout_pass_at_1"] for _, rival in pairs])
    curve = np.mean([run["curves"]["heldout_pass_at_1"] for run, _ in pairs], axis=0)
    spent = np.mean([np.divide(run["curves"]["compute"], stock_compute(rival)) for run, rival in pairs], axis=0)
    reached = np.flatnonzero(curve >= goal - 1e-9)
    if not len(reached):
        return np.inf
    crossing = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(goal, curve[crossing], spent[crossing]))


def gains_at_equal_cost(arm: Arm, baseline: Arm) -> list[float]:
    """In held-out pass@1, when the cheaper run of each pair ends. The dearer one's is read off its curve."""

    def held_out_at(compute: float, run: Record) -> float:
        return float(np.interp(compute, run["curves"]["compute"], run["curves"]["heldout_pass_at_1"]))

    gains = []
    for run, rival in arm.pairs(baseline):
        compute = min(run["compute"], rival["compute"])
        gains.append(held_out_at(compute, run) - held_out_at(compute, rival))
    return gains


def _has_costs(arm: Arm, baseline: Arm) -> bool:
    return arm.has("curves") and baseline.has("curves") and bool(arm.pairs(baseline))


def _cost_to_match_cell(arm: Arm, baseline: Arm) -> str:
    if not _has_costs(arm, baseline):
        return ""
    share = cost_to_match(arm, baseline)
    return f"{share:.2f}" if np.isfinite(share) else "never"


def _equal_cost_cell(arm: Arm, baseline: Arm) -> str:
    return points(gains_at_equal_cost(arm, baseline)) if arm is not baseline and _has_costs(arm, baseline) else ""


LAPSES: Column = ("Lapses", lambda arm, _: f"{lapse_rate(arm):.3f}" if arm.has("lapsed") else "")
COST: Column = ("Cost", lambda arm, _: f"{arm.mean(share_of_stock):.2f}")
COST_TO_MATCH: Column = ("Cost to match", _cost_to_match_cell)
EQUAL_COST: Column = ("Gain at equal cost", _equal_cost_cell)
REPLAYS_SHARE = mean_of("Replay's share", "replay_advantage_share", ".0%", scale=1)
LUCKY = mean_of("Lucky", "lucky_share", ".0%", scale=1)


def share_of_stock(run: Record) -> float:
    """The run's cost, over what its rollouts would cost in stock verl."""
    return run["compute"] / stock_compute(run)


def accuracy_table(arms: Sequence[Arm], baseline: Arm) -> Table:
    """What each arm learnt and lost. Gains are paired by seed."""
    columns = [
        mean_of("Held out", "heldout_pass_at_1"),
        gain_in("heldout_pass_at_1"),
        mean_of("At 16", "heldout_pass_at_16"),
        gain_in("heldout_pass_at_16"),
        mean_of("Trained on", "pass_at_1"),
        gain_in("pass_at_1"),
        LAPSES,
        mean_of("Entropy", "entropy", ".2f", scale=1),
    ]
    if any(arm.has("diversity") and arm.mean("diversity") > 1.01 for arm in arms):
        columns.append(mean_of("Diversity", "diversity", ".2f", scale=1))
    return table_of(arms, baseline, columns)


def cost_table(arms: Sequence[Arm], baseline: Arm) -> Table:
    """What each arm spent, as shares of stock verl's cost, and what it replayed."""
    return table_of(arms, baseline, [COST, COST_TO_MATCH, EQUAL_COST, REPLAYS_SHARE, LUCKY])


def default_rates(search: Sequence[Arm]) -> dict[str, float]:
    """Each method's most accurate rate on the held-out prompts of the search seeds.

    The lowest of the rates that tie with it wins, since that one forgets least.
    """
    rates = {}
    for label, candidates in by_label(search).items():
        best = max(arm.mean("heldout_pass_at_1") for arm in candidates)
        rates[label] = min(arm.lr for arm in candidates if arm.mean("heldout_pass_at_1") >= best - _TIE)
    rates.setdefault("anchor", rates["grpo"])  # it was searched on the chains alone
    # Where the estimator was searched, its preset and its variants with replay take its rate, and elsewhere GRPO's.
    in_pairs = rates.get(name_with_n("retain_grpo", 2), rates["grpo"])
    for name in ("retain_grpo", "retain", "retain_rescue", "retain_anchors"):
        rates.setdefault(name_with_n(name, 2), in_pairs)
    return rates


def grids_to_extend(search: Sequence[Arm]) -> list[str]:
    """The methods whose default rate is the lowest or the highest that was tried."""
    rates = default_rates(search)
    return [label for label, tried in by_label(search).items() if rates[label] in (tried[0].lr, tried[-1].lr)]
