"""`retain-grpo kept`: look at, edit and export the responses that a run replays."""

import argparse
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from retain_grpo.core.settings import whole_number
from retain_grpo.inspection import browse
from retain_grpo.store import checkpoint, edits, run_folder
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable


def _regex(text: str) -> re.Pattern[str]:
    if not text:  # such as an unset shell variable
        raise argparse.ArgumentTypeError("an empty pattern would match every response")
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def add_to(commands: Any) -> None:
    kept = commands.add_parser("kept", help="count, read, delete or export a run's kept responses")
    kept.add_argument("path", type=Path, metavar="PATH", help="a checkpoint, or a run's folder for its latest one")
    kept.set_defaults(run=_count)
    actions = kept.add_subparsers(metavar="ACTION", help="with none, count the responses by source")

    def action(name: str, run: Callable[[argparse.Namespace], None], purpose: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=purpose, description=purpose)
        parser.set_defaults(run=run)
        return parser

    parser = action("list", _list, "show them as text, with step, reward and slip")
    _add_selection_flags(parser)
    parser.add_argument("--sort", choices=("step", "reward", "slip", "tokens"), default="step", help="highest first")
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="show at most N (default 20); 0 for all")
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")

    parser = action("delete", _delete, "delete those that match")
    _add_selection_flags(parser)
    parser.add_argument("--dry_run", action="store_true", help="change nothing")

    parser = action("export", _export, "write them to a file, for fine-tuning")
    _add_selection_flags(parser)
    parser.add_argument(
        "--train_file", nargs="+", action="extend", type=Path, help="the run's data, to add a column of chat messages"
    )
    parser.add_argument("--prompt_key", default="prompt", help="as data.prompt_key")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="ending in .jsonl or .parquet")

    action("undo", _undo, "take back the latest delete or repair")
    action("pack", _pack, "spare the checkpoint from rotation, and copy into it any tokens that it lacks")
    action("repair", _repair, "delete those whose tokens are damaged or missing")
    action("prune", _prune, "free the tokens that no checkpoint in the run's folder needs")


def _add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--key", nargs="+", action="extend", default=[], help="only these prompts")
    add("--source", nargs="+", action="extend", default=[], help="only these values of data_source")
    add("--pattern", type=_regex, metavar="REGEX", help="only responses in which this is found")
    add("--prompt_pattern", type=_regex, metavar="REGEX", help="only prompts in which this is found")
    add("--tokenizer", metavar="NAME", help="a folder or hub name, if the run's own has moved")
    add("--trust_remote_code", action="store_true")


def _selection(args: argparse.Namespace) -> browse.Selection:
    return browse.Selection(args.key, args.source, args.pattern, args.prompt_pattern)


def _open(folder: Path, args: argparse.Namespace) -> tuple[browse.Decoder, list[str]]:
    """The checkpoint behind its decoder, and the keys that the flags choose."""
    decoder = browse.Decoder(checkpoint.read(folder), args.tokenizer, args.trust_remote_code)
    return decoder, _selection(args).of(decoder)


def _count(args: argparse.Namespace) -> None:
    opened = checkpoint.read(edits.find_checkpoint(args.path), verify=True)
    for sentence in opened.damage:
        warn(f"{sentence} No response of this checkpoint is lost.")
    print(f"{opened.folder}: {len(opened.kept)} kept responses, {opened.kept.nbytes / 2**20:.1f} MB")
    if len(opened.kept):
        print(f"\n{browse.counts_by_source(opened.kept).as_markdown()}\n")
    for scorer, count in browse.counts_by_scorer(opened.kept).items():
        print(f"{count} scored by {scorer}")


def _list(args: argparse.Namespace) -> None:
    limit = whole_number("--limit", args.limit, 0) or None
    decoder, keys = _open(edits.find_checkpoint(args.path), args)
    shown = browse.sort_keys(decoder.opened.kept, keys, args.sort)[:limit]
    for lines in browse.listing(decoder, shown, args.full):
        print(lines)
    print(f"Showing {len(shown)} of {len(keys)} matching responses in {decoder.opened.folder}.")


def _delete(args: argparse.Namespace) -> None:
    if _selection(args).is_everything:
        raise RetainError("Say which responses to delete, with --key, --source, --pattern or --prompt_pattern.")
    folder = edits.find_checkpoint(args.path)
    with nullcontext() if args.dry_run else edits.locked(folder):
        decoder, keys = _open(folder, args)
        kept = decoder.opened.kept
        print(f"{len(keys)} of {len(kept)} responses match.")
        if args.dry_run or not keys:
            print("Nothing was changed.")
            return
        for key in keys:
            kept.remove(key)
        original = edits.commit(decoder.opened, set(keys))
    print(f"Deleted {len(keys)} from {folder}, which now holds {len(kept)}.")
    print(f"Other checkpoints are unchanged. `undo` brings back the original, {original.name}.")


def _export(args: argparse.Namespace) -> None:
    from retain_grpo.inspection.export import check_suffix, export, fits_messages

    check_suffix(args.output)
    check_writable(args.output, inputs=args.train_file or ())
    decoder, matching = _open(edits.find_checkpoint(args.path), args)
    kept = decoder.opened.kept
    problems = None
    if args.train_file:
        from retain_grpo.evaluation.precompute import training_problems

        problems = {problem.id: problem for problem in training_problems(args.train_file, args.prompt_key)}
    keys = [key for key in matching if problems is None or fits_messages(kept, key, problems)]
    if len(keys) < len(matching):
        warn(
            f"{len(matching) - len(keys)} responses are left out: they hold tool output, or "
            "--train_file does not hold their prompt as text. Without that flag, all are exported."
        )
    if not keys:
        raise RetainError("There is no response to export.")
    export(decoder, keys, args.output, problems)
    print(f"{args.output}: {len(keys)} responses")


def _undo(args: argparse.Namespace) -> None:
    folder = edits.find_checkpoint(args.path)
    edits.undo(folder)
    print(f"{folder} is as it was before its latest edit.")


def _pack(args: argparse.Namespace) -> None:
    folder = edits.find_checkpoint(args.path)
    print(f"Added {edits.pack(folder) / 2**20:.1f} MB to {folder}, which can now be moved alone.")


def _repair(args: argparse.Namespace) -> None:
    folder = edits.find_checkpoint(args.path)
    lost = edits.repair(folder)
    print(f"Deleted {lost} responses that could not be read from {folder}." if lost else f"{folder} is whole.")


def _prune(args: argparse.Namespace) -> None:
    run_dir = edits.find_run(args.path)
    print(f"Freed {run_folder.prune(run_dir) / 2**20:.1f} MB in {run_dir}.")
