"""Chooses the picture at the top of the page: what the worst run's verdict speaks of, in every run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from retain_grpo.report import curves
from retain_grpo.report.figures import Figures, source_name
from retain_grpo.report.means import mean_rates
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE

# For a kind of finding, the column that marks its prompts, and what a caption calls them.
_MARKED = {"prompts_fell": ("forgotten", "forgotten"), "cut_off": ("cut_off", "cut off")}


class Line(NamedTuple):
    """A curve of the run with the number `run`. A `minor` one is there for comparison."""

    run: int
    name: str
    steps: list[int]
    rates: curves.Curve
    minor: bool = False


@dataclass(frozen=True)
class Picture:
    """A chart with its caption."""

    title: str
    caption: str
    lines: list[Line]


class _Sampled(NamedTuple):
    """The set that the verdict speaks of, as one run sampled it."""

    run: int
    figures: Figures  # of the whole run
    findings: Findings


def picture_of(figures: Sequence[Figures], findings: Sequence[list[Findings]], worst_first: list[int]) -> Picture:
    """The picture of the worst run's verdict. `worst_first` has places in `figures` and `findings`."""
    worst = worst_first[0]
    finding = figures[worst]["finding"]
    kind = finding["set"]
    sampled = {}
    for number in worst_first:
        for each in findings[number]:
            if each.prompts.name == kind and each.prompts.doubt is None:
                sampled[number] = _Sampled(number, figures[number], each)
    if worst not in sampled:  # rates that can support no verdict may well look like a fall
        return Picture("", "", [])
    table = sampled[worst].findings.table
    # Another run may know the sources that this one's dumps do not name.
    source = None if (table.source == UNKNOWN_SOURCE).all() else finding["source"]

    if finding["kind"] == "not_revisited" or not _compared(sampled[worst], source).any():
        lines = [_batch_line(each) for each in sampled.values()]
        return Picture(f"The pass rate in {kind}.", "This is the share of each step's rollouts that were right.", lines)

    caption = "Each line is the mean pass rate of the same prompts, from their first visits to their latest."
    column, word = _MARKED.get(finding["kind"], (None, None))
    if column and source is None and (table[column] & _compared(sampled[worst], None)).any():
        lines = [line for each in sampled.values() for line in _apart(each, table.key[table[column]])]
        where = f" in {figures[worst]['name']}" if len(figures) > 1 else ""
        return Picture(f"The {kind} prompts named as {word}{where}, and the rest.", caption, lines)

    lines = [line for each in sampled.values() for line in _line(each, _compared(each, source), each.figures["name"])]
    subject = "" if source is None else f" of {source_name(finding)}"
    return Picture(f"The pass rate{subject} in {kind}.", caption, lines)


def _compared(sampled: _Sampled, source: str | None) -> pd.Series:
    """The prompts whose first and latest pass rates a sentence gives, for a source or for the whole set."""
    table = sampled.findings.table
    revisited = table.change.notna()
    if source is None:
        return revisited & table.trained
    members = revisited & (table.source == source)
    on_protected = not (members & ~table.protected).any()
    for each in sampled.figures.get("protected", []):
        if each["source"] == source and each["check"] and each["check"]["sampled_in"] == sampled.findings.prompts.name:
            on_protected = each["check"]["same_prompts"]
    return members & (table.protected == on_protected)


def _apart(sampled: _Sampled, keys: pd.Series) -> Iterator[Line]:
    """A run's line of the prompts with these keys, and its line of the rest."""
    compared = _compared(sampled, None)
    is_marked = sampled.findings.table.key.isin(keys)
    name = sampled.figures["name"]
    yield from _line(sampled, compared & is_marked, f"{name}, these prompts")
    for line in _line(sampled, compared & ~is_marked, f"{name}, the rest"):
        yield line._replace(minor=True)


def _line(sampled: _Sampled, members: pd.Series, name: str) -> Iterator[Line]:
    """The line of some prompts, if there are any. Its name has the rates that a sentence would give."""
    if not members.any():
        return
    findings = sampled.findings
    means = mean_rates(findings, findings.table[members].assign(line=name), ["line"]).iloc[0]
    rates = means[["first_pass_rate", "peak_pass_rate", "last_pass_rate"]].dropna()
    span = " → ".join(f"{rate:.0%}" for rate in rates)
    yield Line(sampled.run, f"{name}: {span}", *curves.first_to_latest(findings, members.to_numpy()))


def _batch_line(sampled: _Sampled) -> Line:
    figures = sampled.figures
    (drawn,) = [
        each["curves"] for each in (figures, *figures["held_out"]) if each["set"] == sampled.findings.prompts.name
    ]
    return Line(sampled.run, figures["name"], drawn["steps"], drawn["batch_pass_rate"])
