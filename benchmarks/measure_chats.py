"""Measures `protect_transcripts` on real chat templates and on a large file. benchmarks/README.md has the results.

python -m benchmarks.measure_chats templates FOLDER  ordinary chats under each Jinja template in a folder
python -m benchmarks.measure_chats start             time and memory of `retain-grpo transcripts` on 200,000 chats

The first judges each row by rules of its own, which share no code with the product. Each pair that is wrong, or that is
refused though the template can write the chat, goes to stderr.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tasks.one_shot import SMOL
from retain_grpo.chats.reader import read_chats
from retain_grpo.chats.rows import Limits, RowMaker, stretches_of
from retain_grpo.chats.template import ChatTemplate
from retain_grpo.evaluation.models import load_tokenizer
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table

Message = dict[str, Any]
VERDICTS = ("Right", "Wrong", "Refused, and can be written", "Refused, and cannot")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+?>|<\w+\|>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{4,}\]")
# Every word that matters in a chat begins with who wrote it: the assistant, or anyone else.
_WORD = re.compile(r"(?:own|other)_[a-z]+")
_MARKUP = re.compile(r"<[^<>]*>|\s|\b(?:final|model|thought)\b")  # all that may stand for an empty thought


def _user(word: str) -> Message:
    return {"role": "user", "content": f"Tell me of other_{word}."}


def _reply(word: str, **fields: Any) -> Message:
    return {"role": "assistant", "content": f"It is own_{word}.", **fields}


def _thinking(word: str) -> Message:
    return {"role": "assistant", "content": f"<think>\nFirst own_why{word}.\n</think>\n\nIt is own_{word}."}


def _calling(*words: str, as_text: bool = False, **fields: Any) -> list[Message]:
    calls = []
    results = []
    for word in words:
        arguments = {"place": f"own_at{word}"}
        function = {"name": f"own_{word}", "arguments": json.dumps(arguments) if as_text else arguments}
        calls.append({"id": word.ljust(9, "0"), "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": f"other_from{word}"})
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


_SYSTEM = {"role": "system", "content": "Obey other_rules."}
_SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _SCHEMA}}]
CHATS: dict[str, dict[str, Any]] = {
    "plain": {"messages": [_user("a"), _reply("a")]},
    "system prompt": {"messages": [_SYSTEM, _user("a"), _reply("a")]},
    "three exchanges": {"messages": [_user("a"), _reply("a"), _user("b"), _reply("b"), _user("c"), _reply("c")]},
    "system prompt and two exchanges": {"messages": [_SYSTEM, _user("a"), _reply("a"), _user("b"), _reply("b")]},
    "spaces and code": {"messages": [_user("a"), _reply("a", content="\n```\n  own_a = '\u00e9\u4e2d'\n```\n")]},
    "an unwanted reply": {
        "messages": [_user("a"), _reply("a", content="other_bad", weight=0), _user("b"), _reply("b")]
    },
    "thinking off": {"messages": [_user("a"), _reply("a"), _user("b"), _reply("b")], "enable_thinking": False},
    "a thought in tags": {"messages": [_user("a"), _thinking("a")]},
    "two thoughts": {"messages": [_user("a"), _thinking("a"), _user("b"), _thinking("b")], "enable_thinking": True},
    "reasoning_content": {"messages": [_user("a"), _reply("a", reasoning_content="own_why")]},
    "thinking": {"messages": [_user("a"), _reply("a", thinking="own_why")]},
    "a call": {"messages": [_user("a"), *_calling("f"), _reply("a")], "tools": _TOOLS},
    "arguments as text": {"messages": [_user("a"), *_calling("f", as_text=True), _reply("a")], "tools": _TOOLS},
    "two calls at once": {"messages": [_user("a"), *_calling("f", "g"), _reply("a")], "tools": _TOOLS},
    "two calls in turn": {"messages": [_user("a"), *_calling("f"), *_calling("g"), _reply("a")], "tools": _TOOLS},
    "words and a call": {"messages": [_user("a"), *_calling("f", content="own_wait"), _reply("a")], "tools": _TOOLS},
    "reasoning and a call": {
        "messages": [_user("a"), *_calling("f", reasoning_content="own_why"), _reply("a", reasoning_content="own_so")],
        "tools": _TOOLS,
        "enable_thinking": True,
    },
}


class Stretch(NamedTuple):
    """Some protected text, and all that precedes it in its row."""

    context: str
    text: str
    last_token: int


def tokenizer_with(template: str, model: str = SMOL) -> Any:
    """The model's tokenizer, with this template and its special tokens."""
    tokenizer = load_tokenizer(model, template, trust_remote_code=False)
    tokenizer.add_tokens(sorted(set(_SPECIAL_TOKEN.findall(template))), special_tokens=True)
    return tokenizer


def verdicts(tokenizer: Any, model: str = SMOL) -> Iterator[tuple[str, str, str]]:
    """Each chat's name, its entry of VERDICTS under the tokenizer's template, and the reason unless it is right."""
    maker = RowMaker(ChatTemplate(tokenizer, None, {}), model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in CHATS.values()))
        chats = list(read_chats([str(path)]))
    for (name, row), chat in zip(CHATS.items(), chats, strict=True):
        try:
            rows = maker.rows_of(chat, Limits())
        except RetainError as error:
            yield name, VERDICTS[2 if _can_be_written(tokenizer, row) else 3], str(error)
            continue
        stretches = []
        for each in rows:
            before: list[int] = []
            for protected, tokens in stretches_of(each):
                if protected:
                    stretches.append(Stretch(tokenizer.decode(before), tokenizer.decode(tokens), tokens[-1]))
                before += tokens
        fault = fault_in(tokenizer, row, stretches)
        yield name, VERDICTS[1 if fault else 0], fault


def fault_in(tokenizer: Any, row: dict[str, Any], stretches: list[Stretch]) -> str:
    """What is wrong with these as the protected stretches of the chat in `row`, if anything."""
    messages = row["messages"]
    wanted = [place for place, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    if len(stretches) != len(wanted):
        return f"{len(stretches)} stretches for {len(wanted)} replies"
    for place, (context, text, last_token) in zip(wanted, stretches, strict=True):
        if sorted(_WORD.findall(text)) != sorted(_WORD.findall(json.dumps(messages[place]))):
            return f"not the words of the reply: {text!r}"
        prompts = [prompt for prompt in _renderings(tokenizer, row, place, True) if context.startswith(prompt)]
        if not any(not _MARKUP.sub("", context.removeprefix(prompt)) for prompt in prompts):
            return f"not a rollout's prompt: {context[-200:]!r}"
        if missing := set(_WORD.findall(json.dumps(messages[place - 1]))) - set(_WORD.findall(context)):
            return f"the prompt lacks {missing}"
        if re.search(r"<think>\s*</think>|^\s*</think>|\\\"|\{'", text):
            return f"an empty thought, or arguments that are no JSON: {text!r}"
        thought = context.rpartition("other_")[2] + text
        if thought.count("<think>") != thought.count("</think>"):
            return f"a thought that is not closed, or not opened: {thought!r}"
        goes_on = re.search(r"(?<!tool_call)>\s+<[^<>]*>\Z", text)  # past the end of the turn
        if goes_on or last_token not in tokenizer.added_tokens_decoder:
            return f"it does not end where a rollout would stop: {text!r}"
    return ""


def _renderings(tokenizer: Any, row: dict[str, Any], turns: int, asking: bool) -> Iterator[str]:
    """What transformers makes of the first turns, in each common way of writing them that the template accepts."""
    arguments = {name: value for name, value in row.items() if name != "messages"}
    for way in range(16):
        messages = [_respelt(turn, *(bool(way >> bit & 1) for bit in range(4))) for turn in row["messages"][:turns]]
        with suppress(Exception):
            yield tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asking, **arguments)


def _respelt(turn: Message, in_parts: bool, as_text: bool, with_null: bool, in_fields: bool) -> Message:
    turn = json.loads(json.dumps(turn))
    text = turn["content"] or ""
    reasoning = turn.get("reasoning_content") or turn.get("thinking")
    if in_fields and "</think>" in text:
        reasoning, text = (part.strip() for part in text.removeprefix("<think>").split("</think>"))
    if in_fields and reasoning:
        turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
    for function in (call["function"] for call in turn.get("tool_calls", ())):
        arguments = function["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function["arguments"] = json.dumps(arguments) if as_text else arguments
    content = [{"type": "text", "text": text}] if in_parts else text
    return turn | {"content": None if with_null and not text else content}


def _can_be_written(tokenizer: Any, row: dict[str, Any]) -> bool:
    """Whether every turn's words come out, when the chat ends with that turn or with the next."""
    messages = row["messages"]
    for place, turn in enumerate(messages):
        words = set(_WORD.findall(json.dumps(turn)))
        texts = [*_renderings(tokenizer, row, place + 1, False), *_renderings(tokenizer, row, place + 2, False)]
        if not any(words <= set(_WORD.findall(text)) for text in texts):
            return False
    return True


def templates(folder: Path) -> Table:
    """The pairs of a chat and a template, by their verdict."""
    paths = sorted(folder.glob("*.jinja"))
    counts: Counter[str] = Counter()
    for path in paths:
        for name, verdict, reason in verdicts(tokenizer_with(path.read_text(encoding="utf-8"))):
            counts[verdict] += 1
            if verdict in VERDICTS[1:3]:
                print(f"{verdict}: {path.name}, {name}: {reason}", file=sys.stderr)
    figures = [len(paths), len(CHATS), *(counts[verdict] for verdict in VERDICTS)]
    return Table(["Templates", "Chats", *VERDICTS], [list(map(str, figures))])


def write_chats(path: Path, count: int) -> None:
    """Chats of 1 to 4 exchanges with some 300 words in each. One in a thousand has 200 exchanges."""
    rng = random.Random(0)
    vocabulary = sorted(load_tokenizer(SMOL, None, trust_remote_code=False).get_vocab())
    words = [word[1:] for word in vocabulary if re.fullmatch(r"\u0120[a-z]+", word)]  # those after a space
    texts = [" ".join(rng.choices(words, k=rng.randrange(20, 280))) for _ in range(5000)]
    with path.open("w", encoding="utf-8") as stream:
        for number in range(count):
            exchanges = 200 if number % 1000 == 0 else rng.randint(1, 4)
            roles = ("user", "assistant") * exchanges
            messages = [{"role": role, "content": f"{number}. {rng.choice(texts)}"} for role in roles]
            print(json.dumps({"messages": messages}), file=stream)


def start(count: int) -> Table:
    """The whole command, with its imports, at limits of 2,048 tokens for a prompt and for what follows it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        write_chats(path, count)
        limits = ["--max_prompt_length=2048", "--max_response_length=2048"]
        command = [sys.executable, "-m", "retain_grpo", "transcripts", str(path), "--model", SMOL, *limits]
        started = time.perf_counter()
        said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        seconds = time.perf_counter() - started
        megabytes = path.stat().st_size / 1e6
    print(said.partition("\n")[0], file=sys.stderr)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    figures = [f"{count:,}", f"{megabytes:,.0f}", f"{seconds:.0f}", f"{peak:,.0f}"]
    return Table(["Chats", "File, MB", "Seconds", "Peak memory, MB"], [figures])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.measure_chats",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("templates").add_argument("folder", type=Path, help="such as trl/chat_templates, in TRL")
    commands.add_parser("start").add_argument("--chats", type=int, default=200_000)
    args = parser.parse_args()
    print((templates(args.folder) if args.command == "templates" else start(args.chats)).as_markdown())


if __name__ == "__main__":
    main()
