"""`retain-grpo transcripts`: show what a launch would protect of some chats."""

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.chats import MAX_CHATS
from retain_grpo.cli.flags import add_template_flags
from retain_grpo.core.settings import whole_number
from retain_grpo.util.console import printable, printable_lines, tell

if TYPE_CHECKING:
    from retain_grpo.chats.reader import Chat
    from retain_grpo.core.kept import KeptResponse

_OPEN = "⟦"
_CLOSE = "⟧"


def add_to(commands: Any) -> None:
    parser = commands.add_parser("transcripts", help="show what a launch would protect of a file of chats")
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="as algorithm.protect_transcripts")
    add("--model", required=True, help="the run's model, as a folder or a name on the hub. Its weights are not read")
    add_template_flags(parser)
    add("--max_prompt_length", type=int, metavar="N", help="as data.max_prompt_length; by default there is no limit")
    add("--max_response_length", type=int, metavar="N", help="as data.max_response_length; likewise")
    add("--max_chats", type=int, default=MAX_CHATS, metavar="N", help="as algorithm.protect_max_chats")
    add("--limit", type=int, default=3, metavar="N", help="show the first N chats (default 3); 0 for all")
    add("--json", action="store_true", help="print every row as JSON, with its text and its protected stretches")
    add("--trust_remote_code", action="store_true")
    parser.set_defaults(run=_show)


def _show(args: argparse.Namespace) -> None:
    from retain_grpo.chats.rows import Findings, Limits, RowMaker
    from retain_grpo.chats.sample import sample_chats
    from retain_grpo.chats.template import ChatTemplate
    from retain_grpo.evaluation.models import load_tokenizer

    limits = Limits(_bound(args, "max_prompt_length"), _bound(args, "max_response_length"))
    limit = whole_number("--limit", args.limit, 0)
    chats = sample_chats(args.files, whole_number("--max_chats", args.max_chats, 1))
    tokenizer = load_tokenizer(args.model, args.chat_template, args.trust_remote_code)
    maker = RowMaker(ChatTemplate(tokenizer, None, args.chat_template_kwargs or {}), args.model)
    findings = Findings()
    protected = list(maker.rows_of_all(chats.sample, limits, findings))
    warnings = [*chats.warnings(), *findings.warnings("--max_prompt_length and --max_response_length", bool(protected))]

    rows = [row for _, of_chat in protected for row in of_chat]
    counts = {
        "chats": len(chats.homes),
        "unwanted": chats.unwanted,
        "too_long": len(findings.too_long),
        "protected_chats": len(protected),
        "tokens": sum(row.tokens for row in rows),
        "protected_tokens": sum(int(row.policy_tokens.sum()) for row in rows),
    }
    summary = (
        f"{chats.summary('--max_chats')} A launch would protect {len(protected):,} in {len(rows):,} rows, with "
        f"{counts['protected_tokens']:,} of their {counts['tokens']:,} tokens."
    )
    for warning in warnings:
        tell(f"retain-grpo: warning: {warning}")
    if args.json:
        tell(summary)
        records = [_record(chat, row, tokenizer) for chat, of_chat in protected for row in of_chat]
        print(json.dumps({**counts, "warnings": warnings, "rows": records}, indent=2))
        return
    print(f"{summary} Protected text stands between {_OPEN} and {_CLOSE}.")
    for chat, of_chat in protected[: limit or None]:
        for number, row in enumerate(of_chat, start=1):
            print("\n" + printable(f"{chat.place}, source {chat.home.source}, row {number} of {len(of_chat)}:"))
            print(printable_lines(_marked(row, tokenizer)))


def _bound(args: argparse.Namespace, name: str) -> float:
    value = getattr(args, name)
    return math.inf if value is None else whole_number(f"--{name}", value, 1)


def _texts(row: "KeptResponse", tokenizer: Any) -> list[tuple[bool, str]]:
    """The row's stretches, each with whether it is protected. They are decoded from the tokens that a run would get."""
    from retain_grpo.chats.rows import stretches_of

    return [(protected, tokenizer.decode(tokens)) for protected, tokens in stretches_of(row)]


def _record(chat: "Chat", row: "KeptResponse", tokenizer: Any) -> dict[str, Any]:
    return {
        "place": chat.place,
        "source": chat.home.source,
        "text": tokenizer.decode([*row.prompt_ids.tolist(), *row.response_ids.tolist()]),
        "protected": [text for protected, text in _texts(row, tokenizer) if protected],
    }


def _marked(row: "KeptResponse", tokenizer: Any) -> str:
    return "".join(f"{_OPEN}{text}{_CLOSE}" if protected else text for protected, text in _texts(row, tokenizer))
