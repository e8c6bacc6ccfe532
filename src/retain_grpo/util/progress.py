"""Progress bars, which show only on a terminal and only for work that lasts."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BEFORE_SHOWING = 1


def progress(items: Iterable[Any] | None, action: str, unit: str, total: int | None = None, done: int = 0) -> tqdm:
    """A bar on stderr. Iterate over it for `items`, or else call its `update`."""
    looks = {"unit": unit, "unit_scale": unit == "B", "leave": False}
    return tqdm(items, action, total, initial=done, disable=None, delay=_SECONDS_BEFORE_SHOWING, **looks)
