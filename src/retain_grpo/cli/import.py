"""`retain-grpo import`."""

import argparse
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from retain_grpo.cli.flags import add_success_flags, add_table_flags, judging_of, table_columns
from retain_grpo.util.console import tell
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_folder, check_writable

_WHAT_DUMPS_LOSE = (
    "verl decodes its dumps without special tokens. So these chats lack any that the model wrote, such as a special "
    "<think>, and a right response that was cut off looks whole, unless DAPO marked it `overlong`. If the whole run "
    "used tools, their words count as the model's. Read a few before you protect them."
)
_WHAT_TABLES_LOSE = (
    "Each response is as the table has it, with or without special tokens. A right one that was cut off looks whole, "
    "and the words of tools count as the model's. Read a few before you protect them."
)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("import", help="make a memory from a finished run's dumps, history or table")
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN_DIR", help="verl's dumps, trainer.default_local_dir, or a table")
    add(
        "--data", nargs="+", type=Path, required=True, metavar="FILE", help="the verl files that the next run trains on"
    )
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder, for algorithm.memory_bank_init_path")
    add("--transcripts", type=Path, metavar="FILE", help="also write the run's right responses as chats, in parquet")
    add("--rollout_data_dir", type=Path, metavar="DIR", help="trainer.rollout_data_dir, if it is elsewhere")
    add("--prompt_key", default="prompt", help="as data.prompt_key")
    add_success_flags(parser)
    add_table_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from retain_grpo.inspection.imported import import_memory, right_transcripts, training_set
    from retain_grpo.runs.data_files import DataFiles, write_rows
    from retain_grpo.runs.prompt_set import TRAINING
    from retain_grpo.runs.run import read_runs
    from retain_grpo.runs.run_files import RunFiles

    judging = judging_of(args)
    files = RunFiles.find(args.folder, args.rollout_data_dir, columns=table_columns(args))
    _check_outputs(args, has_dumps=TRAINING in files.dumps)
    if TRAINING in files.dumps or files.history:  # validation plays no part, and its notes would only confuse
        files = replace(files, dumps={kind: folder for kind, folder in files.dumps.items() if kind == TRAINING})
    data = DataFiles(args.data, args.prompt_key, like_verl=True)
    (run,) = read_runs([files], judging, data)
    for note in run.notes:
        tell(note)
    prompts = training_set(run)
    if args.transcripts and prompts.find_response is None:
        if files.table:
            raise RetainError("--transcripts needs a row for each rollout, with its response. See --response_column.")
        raise RetainError("--transcripts needs the dumps of training, and those cannot be read.")

    imported = import_memory(prompts, data)
    chats, unwritten = right_transcripts(prompts, data, args.prompt_key) if args.transcripts else ([], Counter())
    if args.transcripts and not chats:
        _tell_counts("solved prompts", unwritten)
        raise RetainError("No prompt has a right response that can be written as a chat. Leave out --transcripts.")
    imported.write(args.output)
    bank = imported.bank
    mastered = bank.are_mastered(bank.all_entries()).sum()
    tell(f"{len(bank):,} of the {len(data.texts):,} prompts in --data matched, and {mastered:,} are mastered.")
    _tell_counts("prompts in --data", imported.data_left_out)
    _tell_counts("prompts of the run", imported.run_left_out)
    flags = ["algorithm.adv_estimator=retain_grpo", f"algorithm.memory_bank_init_path={args.output}"]
    tell(
        "This memory can start any run that has one, and `retain_grpo` predicts rewards from it at step 1. "
        f"Start from that run's last weights, with:\n  {shlex.join(flags)}"
    )
    if args.transcripts:
        write_rows(args.transcripts, chats)
        caution = _WHAT_TABLES_LOSE if files.table else _WHAT_DUMPS_LOSE
        tell(f"Wrote {len(chats):,} chats to {args.transcripts}, for algorithm.protect_transcripts. {caution}")
        _tell_counts("solved prompts", unwritten)
    print(args.output)


def _check_outputs(args: argparse.Namespace, has_dumps: bool) -> None:
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise RetainError(f"{args.output} exists already. Choose a new folder, or delete that one.")
    check_folder(args.output.parent)
    if args.transcripts is None:
        return
    if not has_dumps:
        raise RetainError("--transcripts needs verl's dumps. For a run that kept responses, use `kept RUN export`.")
    if args.transcripts.suffix != ".parquet":
        raise RetainError("--transcripts writes verl's SFT parquet. End its name in .parquet.")
    if args.transcripts.exists():
        raise RetainError(f"{args.transcripts} exists already. Choose a new file, or delete that one.")
    check_writable(args.transcripts)


def _tell_counts(what: str, by_reason: Counter[str]) -> None:
    for reason, count in by_reason.items():
        tell(f"Left out: {count:,} {what} {reason}.")
