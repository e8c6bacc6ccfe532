"""`retain-grpo bank`."""

import argparse
from pathlib import Path
from typing import Any

from retain_grpo.core.settings import whole_number


def add_to(commands: Any) -> None:
    parser = commands.add_parser("bank", help="show a bank's summary, or the record of a prompt")
    parser.add_argument(
        "path", type=Path, metavar="PATH", help="a bank file, an import, a checkpoint or a run's folder"
    )
    parser.add_argument("--key", nargs="+", action="extend", default=[], help="show these prompts")
    parser.add_argument("--search", metavar="TEXT", help="show the prompts whose key or text holds this")
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="show at most N (default 20); 0 for all")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from retain_grpo.inspection.bank_view import BankView

    limit = whole_number("--limit", args.limit, 0) or None
    view = BankView.open(args.path)
    if not args.key and args.search is None:
        print(*view.summary(), sep="\n")
        return
    keys = view.find(args.key, args.search)
    for record in view.records(keys[:limit]):
        print(record)
    print(f"Showing {len(keys[:limit])} of {len(keys)} matching prompts.")
