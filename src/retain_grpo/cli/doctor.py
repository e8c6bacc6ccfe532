"""`retain-grpo doctor`."""

import argparse
import json
from pathlib import Path
from typing import Any

from retain_grpo.util.console import printable


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the installation, a training command, its data and a bank")
    parser.add_argument("--train_file", nargs="+", action="extend", type=Path, default=[])
    parser.add_argument("--bank", type=Path)
    parser.add_argument("--prompt_key", help="as data.prompt_key (default: the command's, or prompt)")
    parser.add_argument(
        "--run",
        dest="earlier_run",
        type=Path,
        metavar="DIR",
        help="an earlier run's dumps or history, for the forecast",
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("command", nargs="*", help="after `--`: one or more main_ppo commands, which are not run")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from retain_grpo.doctor import examine

    report = examine(args.train_file, args.bank, args.prompt_key, args.command, args.earlier_run)
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        _show_sections(report)
        for number, sections in enumerate(report.get("commands", ()), start=1):
            _show_sections(sections, f" {number}")
        for kind in ("note", "warning", "error"):
            for message in report[f"{kind}s"]:
                print(printable(f"{kind}: {message}"))
    return 1 if report["errors"] else 0


def _show_sections(sections: dict[str, Any], suffix: str = "") -> None:
    for section in filter(
        sections.get, ("versions", "active", "seams", "command", "preset", "data", "bank", "forecast")
    ):
        print(section + suffix)
        for name, value in sections[section].items():
            if name == "assumptions":
                print(*(printable(f"  assuming that {each}") for each in value), sep="\n")
            else:
                print(printable(f"  {name}: {value if isinstance(value, str) else json.dumps(value)}"))
