"""`retain-grpo doctor`."""

import argparse
import json
from pathlib import Path
from typing import Any

from retain_grpo.cli.flags import add_success_flags, add_table_flags, judging_of, table_columns
from retain_grpo.util.console import printable
from retain_grpo.util.table import Table

_OF_THE_INSTALLATION = ("versions", "active", "seams")
_OF_A_COMMAND = ("command", "preset", "data", "bank", "forecast")
_UPPER_BOUNDS = ("replayed_rows_a_step", "kept_mb")


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the installation, a training command, its data and a bank")
    parser.add_argument("--train_file", nargs="+", action="extend", type=Path, default=[])
    parser.add_argument("--bank", type=Path)
    parser.add_argument("--prompt_key", help="as data.prompt_key (default: the command's, or prompt)")
    parser.add_argument("--run", dest="earlier_run", type=Path, metavar="RUN", help="a past run, to choose options by")
    add_success_flags(parser)
    add_table_flags(parser)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("command", nargs="*", help="after `--`: one or more main_ppo commands, which are not run")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from retain_grpo.doctor import examine
    from retain_grpo.runs.dumps import Judging

    judging = judging_of(args)
    of_the_run = (args.earlier_run, table_columns(args), None if judging == Judging() else judging)
    report = examine(args.train_file, args.bank, args.prompt_key, args.command, *of_the_run)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        _show(report)
    return 1 if report["errors"] else 0


def _show(report: dict[str, Any]) -> None:
    """Print the answer, then what to act on, and then the facts behind it."""
    print(_answer(report))
    for kind in ("error", "warning"):
        for message in report[f"{kind}s"]:
            print(printable(f"{kind}: {message}"))
    if not report["installation_is_sound"]:
        _show_sections(report, _OF_THE_INSTALLATION)
    parts = {f" {number}": sections for number, sections in enumerate(report.get("commands", ()), start=1)}
    for suffix, sections in (parts or {"": report}).items():
        if "options" in sections:
            _show_options(sections["options"], suffix)
        _show_sections(sections, _OF_A_COMMAND, suffix)
    for message in report["notes"]:
        print(printable(f"note: {message}"))


def _answer(report: dict[str, Any]) -> str:
    if report["errors"]:
        return "Training could not start."
    has_command = "command" in report or "commands" in report
    answer = "Nothing was found that would stop this launch" if has_command else "The installation is ready to train"
    return f"{answer}, but see the warnings." if report["warnings"] else f"{answer}."


def _show_options(options: dict[str, Any], suffix: str) -> None:
    rows = []
    for name, row in options["rows"].items():
        bound = "at most " if row["is_upper_bound"] else ""
        rows.append([name, f"{bound}{row['step_cost_against_stock']:.2f}", f"{row['trained_share']:.0%}"])
    table = Table([f"Option{suffix}", "Step's cost (stock: 1)", "Trained on"], rows)
    flags = [f"For {name}, add: {row['flags']}" for name, row in options["rows"].items() if row["flags"]]
    print("", *map(printable, options["advice"]), "", table.as_markdown(), *flags, "", sep="\n")


def _show_sections(sections: dict[str, Any], names: tuple[str, ...], suffix: str = "") -> None:
    for section in filter(sections.get, names):
        print(section + suffix)
        for name, value in sections[section].items():
            bound = "at most " if name in _UPPER_BOUNDS else ""
            if value != "off" and not name.endswith("_against_stock"):  # the table has the costs
                print(printable(f"  {name}: {bound}{value if isinstance(value, str) else json.dumps(value)}"))
