"""`retain-grpo report`."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.cli.flags import add_success_flags, add_table_flags, judging_of, table_columns
from retain_grpo.util.console import printable
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable

if TYPE_CHECKING:
    from retain_grpo.runs.export import Choice
    from retain_grpo.runs.run_files import RunFiles

FORMAT = "retain-grpo-report"
VERSION = 2


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="one HTML page of what runs learned and forgot")
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN_DIR", help="verl's dumps, trainer.default_local_dir, or a table")
    add("--output", type=Path, metavar="FILE", help="the page (default: report.html, or none beside an export)")
    add("--json", action="store_true", help="print the page's figures")
    for name in ("rollout_data_dir", "validation_data_dir"):
        add(f"--{name}", nargs="+", type=Path, metavar="DIR", help=f"trainer.{name}, one for each run, if elsewhere")
    add("--data", nargs="+", type=Path, default=[], metavar="FILE", help="the runs' verl files, for sources and export")
    add("--prompt_key", default="prompt", help="as data.prompt_key")
    add("--export_forgotten", type=Path, metavar="FILE", help="write their rows in --data")
    add("--export", type=Path, metavar="FILE", help="write the rows in --data that the next two flags choose")
    add("--selection", type=Path, metavar="CSV", help="choose the prompts in a file that the page exported")
    add("--pass_rate", nargs=2, type=float, metavar=("LO", "HI"), help="choose by that of recent visits, 0 to 1")
    add_success_flags(parser)
    add_table_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from retain_grpo.report.page import write_page
    from retain_grpo.report.phrases import printed_lines
    from retain_grpo.report.summary import summarise
    from retain_grpo.runs.data_files import DataFiles
    from retain_grpo.runs.export import export
    from retain_grpo.runs.findings import judge
    from retain_grpo.runs.forgetting import FALSE_DISCOVERY_RATE
    from retain_grpo.runs.run import read_runs

    judging = judging_of(args)
    found = _find_runs(args)
    inputs = [*args.data, args.selection, *(path for run in found for path in run.paths())]
    page = args.output or (None if args.export or args.export_forgotten else Path("report.html"))
    if page:
        check_writable(page, inputs)
    exports = _exports(args, [*inputs, page], len(found))
    data = DataFiles(args.data, args.prompt_key)

    runs = read_runs(found, judging, data)
    findings = list(map(judge, runs))
    figures = write_page(runs, findings, page) if page else list(map(summarise, runs, findings))
    for run in figures:
        for line in printed_lines(run):
            print(printable(line), file=sys.stderr)
    if args.json:
        summary = {"format": FORMAT, "version": VERSION, "false_discovery_rate": FALSE_DISCOVERY_RATE, "runs": figures}
        print(json.dumps(summary, allow_nan=False))
    elif page:
        print(page)

    for path, choice in exports.items():
        for line in export(findings, choice, data, path):
            print(printable(line), file=sys.stderr)


def _find_runs(args: argparse.Namespace) -> list["RunFiles"]:
    from retain_grpo.runs.run_files import RunFiles

    folders = args.runs or args.rollout_data_dir or args.validation_data_dir
    if not folders:
        raise RetainError("Give a RUN_DIR: a folder of verl's dumps, a run's trainer.default_local_dir, or a table.")
    named = [given or [None] * len(folders) for given in (args.rollout_data_dir, args.validation_data_dir)]
    if any(len(given) != len(folders) for given in named):
        raise RetainError(f"Give --rollout_data_dir and --validation_data_dir one folder for each run: {len(folders)}.")
    return list(map(partial(RunFiles.find, columns=table_columns(args)), folders, *named))


def _exports(args: argparse.Namespace, taken: list[Path | None], runs: int) -> dict[Path, "Choice"]:
    """Each file to export, with its choice of prompts. None of them may be among the `taken` files."""
    from retain_grpo.runs.export import Choice, selected_keys

    if bool(args.export) != bool(args.selection or args.pass_rate):
        raise RetainError("--export FILE writes the prompts that --selection or --pass_rate chooses. Give both parts.")
    if args.pass_rate and not 0 <= args.pass_rate[0] <= args.pass_rate[1] <= 1:
        raise RetainError("--pass_rate takes the least and the most, from 0 to 1, as in --pass_rate 0.1 0.9.")
    if args.pass_rate and runs > 1:
        raise RetainError(f"--pass_rate goes by one run's rates, and there are {runs}. Give one RUN_DIR.")
    keys = selected_keys(args.selection) if args.selection else None
    asked = (
        ("--export_forgotten", args.export_forgotten, Choice(forgotten=True)),
        ("--export", args.export, Choice(keys=keys, pass_rate=args.pass_rate)),
    )
    exports: dict[Path, Choice] = {}
    for flag, path, choice in asked:
        if path is None:
            continue
        if not args.data:
            raise RetainError(f"{flag} copies rows from the run's data.train_files. Name those in --data.")
        if path.suffix != ".parquet":
            raise RetainError(f"{flag} writes parquet, which verl knows by its name. End it in .parquet.")
        check_writable(path, [*taken, *exports])
        exports[path] = choice
    return exports
