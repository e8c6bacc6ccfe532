"""The results of `bench stages` as tables. The terminal and the docs both show these."""

from collections.abc import Callable

from retain_grpo.bench.common.summary import points
from retain_grpo.bench.stages.results import Arm, Record, arms
from retain_grpo.util.table import Table
from retain_grpo.util.types import Floats


def percent(rates: Floats) -> str:
    return f"{100 * rates.mean():.1f}"


def _baseline(by_label: dict[str, Arm]) -> Arm:
    return by_label.get("grpo", next(iter(by_label.values())))


def _gain(arm: Arm, baseline: Arm, rates: Callable[[Arm], Floats]) -> str:
    return "" if arm is baseline else points((rates(arm) - rates(baseline)).tolist())


def outcome_table(results: Record, pair: str) -> Table:
    """A change is from the start of stage 2. A gain is over `grpo`, or else the first method. Both pair by seed."""
    by_label = arms(results, pair)
    baseline = _baseline(by_label)
    first, first_held_out, second, second_held_out = (
        percent(baseline.before(prompts)) for prompts in ("first", "first_held_out", "second", "second_held_out")
    )
    rows = [["before stage 2", first, "", first_held_out, "", "", second, "", second_held_out, ""]]
    for arm in by_label.values():
        rows.append(
            [
                arm.label,
                percent(arm.after("first")),
                points(arm.change("first").tolist()),
                percent(arm.after("first_held_out")),
                points(arm.change("first_held_out").tolist()),
                f"{arm.lost()} of {arm.mastered()}",
                percent(arm.after("second")),
                _gain(arm, baseline, lambda each: each.after("second")),
                percent(arm.after("second_held_out")),
                _gain(arm, baseline, lambda each: each.after("second_held_out")),
            ]
        )
    return Table(
        ["Method", "Stage 1", "Change", "Held out", "Change", "Lost", "Stage 2", "Gain", "Held out", "Gain"], rows
    )


def cost_table(results: Record, pair: str) -> Table:
    """What stage 2 cost, as means over the seeds, and its gain over the baseline at the baseline's cost."""
    by_label = arms(results, pair)
    baseline = _baseline(by_label)
    rows = []
    for arm in by_label.values():
        protecting = arm.cost("protecting_rollouts").mean()
        rows.append(
            [
                arm.label,
                f"{arm.cost('rollouts').mean():,.0f}" + (f" + {protecting:,.0f}" if protecting else ""),
                *(f"{arm.cost(name).mean():,.0f}" for name in ("trained_tokens", "replayed_tokens", "scored_tokens")),
                f"{arm.curve('cpu_seconds')[:, -1].mean():.0f}",
                _gain(arm, baseline, lambda each: each.second_at_the_cost_of(baseline, "rollouts")),
                _gain(arm, baseline, lambda each: each.second_at_the_cost_of(baseline, "cpu_seconds")),
            ]
        )
    header = ["Method", "Rollouts", "Trained tokens", "Of them replayed", "Scored tokens", "CPU seconds"]
    return Table([*header, "Gain at equal total rollouts", "Gain at equal time"], rows)
