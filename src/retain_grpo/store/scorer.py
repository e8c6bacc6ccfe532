"""What calls a response a success. Each kept response records it, so that a later run can tell when it has changed."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from retain_grpo.core.kept import Scorer
from retain_grpo.core.success import SuccessRule


def describe_scorer(measured_with: Mapping[str, Any], rule: SuccessRule) -> Scorer:
    """A run's scorer, from its bank's `measured_with` and its rule for success.

    The reward range is part of it, because its top is the default threshold.
    """
    reward = {name: measured_with[name] for name in ("reward_function", "reward_range") if name in measured_with}
    return reward | asdict(rule)


def changes(earlier: Scorer | None, current: Scorer) -> list[str]:
    """How two scorers differ, in one phrase for each part. A part that was not recorded counts as the same.

    A scorer has a `keep_key` only where one is set. Setting it is a change. Unsetting it refuses nothing, and is none.
    """
    if not earlier:
        return []
    earlier = {"keep_key": None, **earlier}
    return [
        f"{name} was {earlier[name]!r} and is now {value!r}"
        for name, value in current.items()
        if name in earlier and earlier[name] != value
    ]
