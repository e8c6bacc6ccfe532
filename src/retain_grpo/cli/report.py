"""`retain-grpo report`."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.cli.flags import add_success_flags, success_rule
from retain_grpo.core.settings import parse_reward_range
from retain_grpo.util.console import printable
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable

if TYPE_CHECKING:
    from retain_grpo.runs.run import RunFiles

FORMAT = "retain-grpo-report"
VERSION = 1


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="one HTML page of what runs learned and forgot")
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN_DIR", help="a folder of verl's dumps, or trainer.default_local_dir")
    add("--output", type=Path, default=Path("report.html"), metavar="FILE")
    add("--json", action="store_true", help="print the page's figures")
    for name in ("rollout_data_dir", "validation_data_dir"):
        add(f"--{name}", nargs="+", type=Path, metavar="DIR", help=f"trainer.{name}, one for each run, if elsewhere")
    add("--data", nargs="+", type=Path, default=[], metavar="FILE", help="the runs' verl files, for sources and export")
    add("--prompt_key", default="prompt", help="as data.prompt_key")
    add(
        "--export_forgotten", type=Path, metavar="FILE", help="write their rows in --data as parquet, for protect_files"
    )
    add_success_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from retain_grpo.report.page import write_page
    from retain_grpo.runs.data_files import DataFiles, write_rows
    from retain_grpo.runs.dumps import Judging
    from retain_grpo.runs.forgetting import FALSE_DISCOVERY_RATE
    from retain_grpo.runs.prompt_set import TRAINING
    from retain_grpo.runs.run import read_runs

    judging = Judging(success_rule(args), parse_reward_range(args.reward_range))
    found = _find_runs(args)
    _check_outputs(args, [*args.data, *(path for run in found for path in run.paths())])
    data = DataFiles(args.data, args.prompt_key)

    runs = write_page(read_runs(found, judging, data), args.output)
    for run in runs:
        for line in (*run["notes"], run["verdict"]):
            print(printable(f"{run['name']}: {line}"), file=sys.stderr)
    summary = {"format": FORMAT, "version": VERSION, "false_discovery_rate": FALSE_DISCOVERY_RATE, "runs": runs}
    print(json.dumps(summary, allow_nan=False) if args.json else args.output)

    if args.export_forgotten:
        # Training prompts only: to protect a held-out prompt is to train on it.
        forgotten = {prompt["key"] for run in runs if run["set"] == TRAINING for prompt in run["forgotten_prompts"]}
        rows = data.rows(forgotten)
        if not rows:
            cause = "no forgotten prompt is in the --data files" if forgotten else "no training prompt was forgotten"
            if not forgotten and any(run["no_verdict"] for run in runs):
                cause = "there is no verdict"
            raise RetainError(f"{args.export_forgotten} was not written: {cause}.")
        write_rows(args.export_forgotten, rows.values())
        print(
            f"Wrote {len(rows):,} of {len(forgotten):,} forgotten prompts to {args.export_forgotten}", file=sys.stderr
        )


def _find_runs(args: argparse.Namespace) -> list["RunFiles"]:
    from retain_grpo.runs.run import RunFiles

    folders = args.runs or args.rollout_data_dir or args.validation_data_dir
    if not folders:
        raise RetainError("Give a RUN_DIR: a folder of verl's dumps, or a run's trainer.default_local_dir.")
    named = [given or [None] * len(folders) for given in (args.rollout_data_dir, args.validation_data_dir)]
    if any(len(given) != len(folders) for given in named):
        raise RetainError(f"Give --rollout_data_dir and --validation_data_dir one folder for each run: {len(folders)}.")
    return list(map(RunFiles.find, folders, *named))


def _check_outputs(args: argparse.Namespace, inputs: list[Path]) -> None:
    check_writable(args.output, inputs)
    if args.export_forgotten:
        if not args.data:
            raise RetainError("--export_forgotten copies rows from the run's data.train_files. Name those in --data.")
        if args.export_forgotten.suffix != ".parquet":
            raise RetainError("--export_forgotten writes parquet, which verl knows by its name. End it in .parquet.")
        check_writable(args.export_forgotten, [*inputs, args.output])
