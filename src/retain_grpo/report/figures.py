"""Reads the figures of a set or a source, as `summary.py` makes them, for the verdict, the advice and the page."""

from typing import Any

from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE

FEW_PROMPTS = 0.01  # the share of a set below which its forgotten prompts are next to nothing
FEW_POINTS = 5  # of a mean pass rate
_MOST_OF_A_FALL = 0.75
_QUOTED_SOURCE = 60

Figures = dict[str, Any]


def forgotten_count(figures: Figures) -> int:
    """The one count of a set's or a source's forgotten prompts: the estimate, or else the fewest that there can be."""
    return max(figures["estimated_fallen"] or 0, surely_forgotten(figures))


def surely_forgotten(figures: Figures) -> int:
    """The fewest prompts that were forgotten: the low end of the interval, or those that can be named."""
    return max((figures["estimated_fallen_interval"] or [0])[0], figures["forgotten"])


def judged(figures: Figures) -> int:
    """How many prompts could have shown a fall. It is at least 1, since shares are taken of it."""
    return max(1, figures["revisited"], figures["forgotten"])


def forgot_many(figures: Figures) -> bool:
    """Whether a set forgot more than a few prompts, and surely at least half of a few."""
    few = FEW_PROMPTS * judged(figures)
    return forgotten_count(figures) >= few and surely_forgotten(figures) >= few / 2


def fallen_by_cuts(figures: Figures) -> int:
    """How many more prompts of a set would count as forgotten, were a response that was cut off taken as wrong."""
    return max(figures["cut_off"], figures["estimated_cut_off"] or 0)


def fell_by_cuts(figures: Figures) -> bool:
    """Whether most of a set's falls came from responses that were cut off."""
    if figures["pass_rate_fell"] and figures["points_cut_off"] >= _MOST_OF_A_FALL * points_lost(figures):
        return True
    return fallen_by_cuts(figures) > max(forgotten_count(figures), FEW_PROMPTS * judged(figures))


def points_lost(rates: Figures) -> float:
    """How far a mean pass rate fell to the latest visits, from its peak or else the first, in percentage points."""
    return 100 * ((rates.get("peak_pass_rate") or rates["first_pass_rate"]) - rates["last_pass_rate"])


def fallen_parts(figures: Figures) -> list[Figures]:
    """The sources of a set whose mean fell. The set leads them if it fell, and they explain under half of that."""
    sources = [each for each in figures["sources"] if each["pass_rate_fell"] and each["last_pass_rate"] is not None]
    explained = sum(points_lost(each) * each["revisited"] for each in sources)
    if figures["pass_rate_fell"] and 2 * explained < points_lost(figures) * figures["revisited"]:
        return [figures, *sources]
    return sources


def is_in_doubt(source: Figures) -> bool:
    """Whether a protected source is neither shown to have fallen, nor to have held on prompts that have no anchor."""
    if source["outcome"] == "kept":
        return source["check"]["same_prompts"]
    return source["outcome"] != "fell"


def source_name(source: Figures) -> str:
    """A source as a sentence names it: in quotes, and cut short if it is long."""
    return repr(source["source"][:_QUOTED_SOURCE])


def is_named(part: Figures) -> bool:
    """Whether these are the figures of a known source, and not of a whole set."""
    return part.get("source", UNKNOWN_SOURCE) != UNKNOWN_SOURCE
