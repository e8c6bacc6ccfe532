"""The rule that picks a method's default learning rate from runs on the search seeds."""

from collections.abc import Sequence

from retain_grpo.bench.common.arms import Arm, by_label, default_baseline, most_accurate


def lapse_limit(task: str, grpo: Arm) -> float:
    """The lapses per mastered prompt that anchors may have, given GRPO at its most accurate rate.

    On `long_addition` GRPO's rates nearly tie on accuracy while their lapses differ widely, so the limit is absolute.
    """
    return {"addition": grpo.lapse_rate / 2, "long_addition": 0.05}.get(task, grpo.lapse_rate)


def default_rates(task: str, search: Sequence[Arm]) -> dict[str, float]:
    """Each method's most accurate rate. For `anchor`, the most accurate within the lapse limit, or else the calmest."""
    limit = lapse_limit(task, default_baseline(search))
    rates = {}
    for name, candidates in by_label(search).items():
        if candidates[0].method == "anchor":
            calmest = min(candidates, key=lambda arm: arm.lapse_rate)
            candidates = [arm for arm in candidates if arm.lapse_rate <= limit] or [calmest]
        rates[name] = most_accurate(candidates).lr
    rates["grpo_no_skip"] = rates["grpo"]  # the same gradients, so it needs no search of its own
    return rates


def grids_to_extend(task: str, search: Sequence[Arm]) -> list[str]:
    """The methods whose default rate is the lowest or the highest that was tried."""
    rates = default_rates(task, search)
    return [name for name, tried in by_label(search).items() if rates[name] in (tried[0].lr, tried[-1].lr)]
