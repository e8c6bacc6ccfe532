"""The day's date, which some chat templates write into every prompt, so that a log spells it anew after midnight."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from retain_grpo.runs.prompt_set import PromptSet

# As in 2026-03-09, 09 Mar 2026 and Monday, March 9, 2026, with or without a time.
_DATE = (
    r"(?:\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
    r"(?:\d{1,4}[-/.年]\d\d?[-/.月]\d{1,4}|\d\d?\.? [^\W\d]{3,9},? \d{4}|\b[^\W\d]{3,9} \d\d?,? \d{4})"
    r"(?:,?[ T]\d\d:\d\d(?::\d\d)?)?"
)
_ANY_DATE = re.compile(_DATE)
_LABELLED_DATE = re.compile(rf"(?P<label>(?:[Dd]ate|day|日期)[^\n\d]{{1,12}}?)(?P<date>{_DATE})")
_USERS_TURN = re.compile(r"user[\n<]|User: ")
_SAMPLE = 16


def undated(text: str) -> str:
    """The text with one and the same mark in the place of each date."""
    return _ANY_DATE.sub("\0", text)


def without_days_date(prompts: PromptSet) -> list[int] | None:
    """For each logged prompt, a hash of what it is without the day's date. None if the template writes no date.

    A date is the day's, and not the question's, if most prompts have it under one label before the user's turn, and a
    step mostly has one.
    """
    count = len(prompts.prompts)
    sample = np.unique(np.linspace(0, count - 1, _SAMPLE, dtype=int)).tolist()
    labels: Counter[str] = Counter()
    for prompt in sample:
        labels.update({found["label"] for found in _labelled_dates(prompts.text_of(prompt))})
    common = {label for label, uses in labels.items() if uses > len(sample) / 2}
    if not common:
        return None

    dates: dict[str, list[str | None]] = {label: [None] * count for label in common}
    for prompt in range(count):
        for label, found in _first_dates(prompts.text_of(prompt), common).items():
            dates[label][prompt] = found["date"]
    of_visits = pd.DataFrame(dates).iloc[prompts.visits.prompt]
    in_a_step = of_visits.groupby(prompts.visits.step.to_numpy()).nunique().mean()
    of_the_day = set(in_a_step.index[(in_a_step < 2) & (of_visits.nunique() > 1)])
    if not of_the_day:
        return None

    hashes = []
    for prompt in range(count):
        text = prompts.text_of(prompt)
        for found in reversed(_first_dates(text, of_the_day).values()):
            text = text[: found.start("date")] + text[found.end() :]
        hashes.append(hash((text, prompts.gold_of(prompt))))
    return hashes


def _labelled_dates(text: str) -> Iterator[re.Match[str]]:
    users_turn = _USERS_TURN.search(text)
    return _LABELLED_DATE.finditer(text, 0, users_turn.start() if users_turn else len(text))


def _first_dates(text: str, labels: set[str]) -> dict[str, re.Match[str]]:
    """The first date under each of the labels, in the text's order. A later one is the question's."""
    first: dict[str, re.Match[str]] = {}
    for found in _labelled_dates(text):
        if found["label"] in labels:
            first.setdefault(found["label"], found)
    return first
