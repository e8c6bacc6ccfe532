"""Assembles the page: one file that holds its data, its scripts and the charting library, and may fetch nothing."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import permutations, product
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from retain_grpo.core.mixture import FALL
from retain_grpo.report import curves, listing
from retain_grpo.report.figures import Figures, forgotten_count, surely_forgotten
from retain_grpo.report.listing import Listing
from retain_grpo.report.picture import picture_of
from retain_grpo.report.protection import HIGH_SLIP
from retain_grpo.report.summary import LISTED_SOURCES, summarise
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.evaluations import encodable
from retain_grpo.runs.findings import Findings, judge
from retain_grpo.runs.forgetting import FALSE_DISCOVERY_RATE
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE
from retain_grpo.runs.run import Run, read_runs
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.util.files import write_text

MAX_BYTES = 19_000_000
_ASSETS = files("retain_grpo.report") / "assets"
_OWN_SCRIPTS = ("charts.js", "export.js", "prompts.js", "dialog.js", "main.js")


def write_report(folders: Sequence[Path], output: Path, data: Sequence[Path] = ()) -> list[Figures]:
    """Write the page of some run folders and their `data` files, with every other option at its default."""
    runs = read_runs([RunFiles.find(folder) for folder in folders], data=DataFiles(data))
    return write_page(runs, list(map(judge, runs)), output)


def write_page(runs: Sequence[Run], findings: Sequence[list[Findings]], output: Path) -> list[Figures]:
    """Write the page of some runs, given the findings of each. Returns each run's figures."""
    figures = list(map(summarise, runs, findings))
    drawn = list(map(_drawn, runs, figures))
    unmatched = _unmatched(runs)
    worst_first = sorted(range(len(runs)), key=lambda number: -figures[number]["finding"]["severity"])
    picture = picture_of(figures, findings, worst_first)
    scripts = [library_script(), "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _OWN_SCRIPTS)]
    script_hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]

    def render(listings: list[Listing]) -> str:
        data = [
            each | {"unmatched": others, "rows": table.rows}
            for each, others, table in zip(drawn, unmatched, listings, strict=True)
        ]
        page = _template().render(
            runs=figures,
            worst_first=worst_first,
            picture=picture,
            picture_data=listing.script_json([line._asdict() for line in picture.lines]),
            notes=[[_without_folders(note, run.files) for note in run.notes] for run in runs],
            left_out=list(map(_left_out, findings, figures, listings)),
            data=listing.script_json(data),
            scripts=scripts,
            script_hashes=script_hashes,
        )
        return encodable(page)

    room = MAX_BYTES - len(render([Listing() for _ in runs]).encode())
    write_text(output, render(listing.list_prompts(findings, room)))
    return figures


def library_script() -> str:
    """plotly.js, as the installed package ships it."""
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _drawn(run: Run, figures: Figures) -> dict[str, Any]:
    """What the page's charts need of one run."""
    return {
        "name": run.name,
        "alarming": figures["alarming"],
        "ties_are_idle": figures.get("no_signal_share") is not None,
        "sets": [{"name": each["set"], **each["curves"]} for each in (figures, *figures["held_out"])],
        "stage_starts": figures.get("stage_starts", []),
        "heat_map": curves.heat_map(run.sets[0]),
        "mapped_visits": curves.mapped_visits(run.sets[0]),
    }


def _unmatched(runs: Sequence[Run]) -> list[list[int]]:
    """For each run, the numbers of the runs with which it has no prompt in common."""
    unmatched: list[list[int]] = [[] for _ in runs]
    for one, other in permutations(range(len(runs)), 2):
        alike = [(own, theirs) for own, theirs in product(runs[one].sets, runs[other].sets) if own.name == theirs.name]
        if not any(own.prompts.key.isin(theirs.prompts.key).any() for own, theirs in alike):
            unmatched[one].append(other)
    return unmatched


@cache
def _template() -> Template:
    loader = PackageLoader("retain_grpo.report", "assets")
    templates = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    templates.filters["count"] = lambda value: "" if value is None else f"{value:,.0f}"
    templates.filters["percent"] = lambda value: "" if value is None else f"{value:.1%}"
    templates.filters["forgotten"] = forgotten_count
    templates.filters["surely_forgotten"] = surely_forgotten
    templates.globals.update(false_discovery_rate=FALSE_DISCOVERY_RATE, unknown_source=UNKNOWN_SOURCE)
    templates.globals.update(fall=FALL, high_slip=HIGH_SLIP)
    return templates.get_template("report.html.j2", globals={"listed_sources": LISTED_SOURCES})


def _without_folders(note: str, run: RunFiles) -> str:
    """A note whose paths begin at the run's own folders. People share the page, so it must not say where those lie."""
    folders = [run.folder, *run.dumps.values()]
    parents = {os.path.join(path.parent, "") for folder in folders for path in (folder, folder.resolve())}
    longest_first = sorted(map(re.escape, parents), key=len, reverse=True)
    return re.sub(rf"(?<![\w./-])(?:{'|'.join(longest_first)})", "", note)


def _left_out(findings: list[Findings], figures: Figures, table: Listing) -> dict[str, list[str]]:
    """Sentences on what had no room, under `table` and `charts`."""
    sets = [figures, *figures["held_out"]]
    said: dict[str, list[str]] = {"table": [], "charts": []}
    prompts = sum(len(listing.listable(each.table)) for each in findings)
    if len(table.rows) < prompts:
        named = sum(each["forgotten"] for each in sets)
        listed = sum("forgotten" in row["tags"] for row in table.rows)
        forgotten = "all" if listed == named else f"{listed:,} of the {named:,}"
        said["table"].append(
            f"To keep the page small, the table, its search and its CSV hold {len(table.rows):,} of {prompts:,} "
            f"prompts: {forgotten} that can be named as forgotten, any that another run forgot, and then those nearest "
            "to a fall. The figures above count every prompt, and --json lists all that can be named."
        )
    if without := sum(row.get("responses", {}) is None for row in table.rows):
        said["table"].append(f"The page is full, so the responses of {without:,} of these prompts are left out.")
    if table.response_characters < listing.MAX_RESPONSE_CHARACTERS:
        said["table"].append(
            f"To fit, forgotten prompts' responses are cut to {table.response_characters:,} characters."
        )
    if any(len(row.get("slip", ())) == listing.MAX_SLIPS for row in table.rows):
        said["table"].append(f"A prompt shows its latest {listing.MAX_SLIPS} slips at most.")
    if any(len(each["curves"]["steps"]) == curves.MAX_POINTS for each in sets):
        said["charts"].append(f"A curve has at most {curves.MAX_POINTS} points, each for the steps up to it.")
    if (sources := max(len(each["sources"]) for each in sets)) > curves.MAX_SOURCES:
        said["charts"].append(
            f"Of {sources:,} sources, the charts show {curves.MAX_SOURCES} and the tables up to {LISTED_SOURCES}: "
            "the protected, then the largest. --json has the figures of all."
        )
    return said
