"""Finds what a model would have had to write for one turn of a chat, and after which prompt.

The prompt is always what the template gives a rollout. The reply cannot be had by taking that from the finished chat,
since templates move the system prompt, drop earlier reasoning, and begin a reply in a way that no finished turn shows.
So the turns before the reply get markers, and only what follows the last marker is compared. A marker that does not
come out shows a part that the template drops.
"""

import re
from dataclasses import dataclass, replace

from retain_grpo.chats.reader import Chat
from retain_grpo.chats.template import MARKER, TRIAL_ANSWER, TRIAL_REASONING, ChatTemplate
from retain_grpo.chats.turns import Turn
from retain_grpo.util.errors import RetainError

_OPENS_THOUGHT = re.compile(r"<((?:\w+:)?(?:think|thought))>\s*\Z")
_CLOSES_THOUGHT = re.compile(r"</(?:\w+:)?(?:think|thought)>")
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>\s*")
_ADVICE = "Remove that part, or use a chat template that has a place for it."


@dataclass(frozen=True)
class Reply:
    """One turn of the assistant's, as text."""

    context: str  # the whole prompt
    words: str  # all that the template writes for the turn after that
    ending: str  # what the template puts after the text of a chat's last turn


class _Slot:
    """The place of one reply in a chat, in which different replies can be tried."""

    def __init__(self, template: ChatTemplate, chat: Chat, turns: list[Turn], position: int) -> None:
        self._template = template
        self._arguments = chat.arguments
        # The turns up to the previous protected one were checked with it.
        first = max((place + 1 for place in range(position) if turns[place].protected), default=0)
        self._history = turns[:first]
        parts: dict[str, str] = {}
        for place in range(first, position):
            self._history.append(_marked(turns[place], place, parts))
        asked = template.render(self._history, chat.arguments, asking=True)
        _check_shown(parts, asked)
        self._last_marker = next(reversed(parts), None)
        self.opening = self._tail(asked)  # from the end of the previous turn's words to the end of the prompt

    def written(self, reply: Turn) -> str:
        """What follows the previous turn's words, in a chat that ends with `reply`."""
        return self._tail(self._template.render([*self._history, reply], self._arguments))

    def opening_with_thinking(self) -> str:
        """The `opening` of a prompt that asks for reasoning."""
        return self._tail(self._template.render(self._history, self._arguments | {"enable_thinking": True}, True))

    def _tail(self, text: str) -> str:
        return text.rpartition(self._last_marker)[2] if self._last_marker else text


def reply_at(template: ChatTemplate, chat: Chat, position: int) -> Reply:
    """The chat's turn at `position`. Raises RetainError if no rollout under this template could have written it."""
    turns = chat.turns[: position + 1]
    if template.has_reasoning_field:
        turns = list(map(_with_reasoning_apart, turns))
    slot = _Slot(template, chat, turns, position)
    turn = turns[position]
    name = f"turn {position + 1}"
    if turn.calls:
        parts: dict[str, str] = {}
        _check_shown(parts, slot.written(_marked(turn, position, parts)))
    lead_in, shown, ending = slot.written(Turn("assistant", TRIAL_ANSWER)).partition(TRIAL_ANSWER)
    if not shown:
        raise RetainError(f"the chat template leaves out {name}.")

    thought = ""
    if opened := _OPENS_THOUGHT.search(slot.opening):
        turn = _with_reasoning_apart(turn, opened[1])
        if not template.has_reasoning_field:  # it never writes a finished thought, so that is ours to put in
            thought = turn.reasoning
            turn = replace(turn, reasoning="")
    skipped, words = _after_the_prompt(template, slot, lead_in, turn, name)
    if turn.reasoning and words == _after(slot.opening, slot.written(replace(turn, reasoning=""))):
        raise RetainError(f"the chat template leaves out the reasoning of {name}. {_ADVICE}")
    if _unspaced(turn.text) not in _unspaced(words):
        raise RetainError(f"the chat template leaves out part of {name}, as some do with reasoning. {_ADVICE}")

    asked = template.render(turns[:position], chat.arguments, asking=True)
    if thought:
        return Reply(asked, thought + skipped + words, ending)
    if empty := _EMPTY_THOUGHT.match(words):
        return Reply(asked + skipped + empty[0], words[empty.end() :], ending)
    return Reply(asked + skipped, words, ending)


def _after_the_prompt(template: ChatTemplate, slot: _Slot, lead_in: str, turn: Turn, name: str) -> tuple[str, str]:
    """What would have to follow the prompt, in two parts: what stands for no reasoning, and the turn itself.

    The first is context. Anchored, it would teach a model that reasons to stop doing so. `lead_in` is what the template
    writes before the text of a turn that has no reasoning.
    """
    written = slot.written(turn)
    words = _after(slot.opening, written)
    thinks_in_text = turn.text.lstrip().startswith("<think>") and not _EMPTY_THOUGHT.match(turn.text)
    if thinks_in_text and (turn.reasoning or "</think>" not in turn.text):
        raise RetainError(f"{name} has a thought that never ends, or a second one beside its reasoning.")
    if (turn.reasoning or thinks_in_text) and (words is None or _CLOSES_THOUGHT.search(slot.opening)):
        raise RetainError(
            f"{name} has reasoning, and the chat template's prompt leaves no room for any. Turn thinking on for the "
            "chat, as with a column `enable_thinking` that is true, or remove the reasoning."
        )
    if words is not None:
        skipped = _after(slot.opening, lead_in) or ""
        stands_for_thought = skipped.strip() and (template.has_reasoning_field or _CLOSES_THOUGHT.search(skipped))
        if stands_for_thought and not turn.reasoning and words.startswith(skipped):
            return skipped, words.removeprefix(skipped)
        return "", words

    words = _after(lead_in, written)
    closing = _closing_of_thought(slot)
    if words is None or closing is None or _after(lead_in, slot.opening) is None:
        raise RetainError(
            f"the chat template begins {name} in one way for a rollout, {slot.opening[-60:]!r}, and in another in a "
            f"finished chat, {written[:80]!r}."
        )
    return closing, words


def _closing_of_thought(slot: _Slot) -> str | None:
    """What closes the thought that the prompt has begun. It is empty if the prompt closes it, and None with none."""
    if tag := _OPENS_THOUGHT.search(slot.opening):
        return f"\n</{tag[1]}>\n\n"
    if _CLOSES_THOUGHT.search(slot.opening) or slot.opening != slot.opening_with_thinking():
        return ""  # that is how this template turns thinking off
    reasoned = slot.written(Turn("assistant", TRIAL_ANSWER, TRIAL_REASONING)).partition(TRIAL_ANSWER)[0]
    before, shown, between = reasoned.partition(TRIAL_REASONING)
    return _after(slot.opening, before + between) if shown else None


def _with_reasoning_apart(turn: Turn, opened: str | None = None) -> Turn:
    """The assistant's turn, with the thought that begins its text moved to its `reasoning`.

    The thought stands in <think> tags, or in the tag that the prompt has `opened`, whose start a rollout's text lacks.
    """
    thought, closed, answer = turn.text.lstrip().partition(f"</{opened or 'think'}>")
    start = f"<{opened or 'think'}>"
    begins_the_text = thought.startswith(start) or (opened and start not in thought)
    if turn.role != "assistant" or turn.reasoning or not (closed and begins_the_text):
        return turn
    return replace(turn, reasoning=thought.removeprefix(start).strip(), text=answer.lstrip("\n"))


def _marked(turn: Turn, position: int, parts: dict[str, str]) -> Turn:
    """The turn with a marker in its text, and in each call's name and arguments. `parts` gains what each stands for."""

    def marker(part: str) -> str:
        word = f"{MARKER}{position}x{len(parts)}x"
        parts[word] = f"{part} turn {position + 1}"
        return word

    text = turn.text + marker(f"the {turn.role}'s words in") if turn.text else ""
    calls = []
    for call in turn.calls:
        name = call.name + marker("the tool call in")
        arguments = {"key": marker("the arguments of the tool call in")} if call.arguments else {}
        calls.append(replace(call, name=name, arguments=arguments))
    return replace(turn, text=text, calls=tuple(calls))


def _check_shown(parts: dict[str, str], text: str) -> None:
    for marker, part in parts.items():
        if marker not in text:
            raise RetainError(f"the chat template leaves out {part}. {_ADVICE}")


def _after(beginning: str, text: str) -> str | None:
    """The rest of `text`, if it has this beginning but for white space. Otherwise None."""
    if text.startswith(beginning):
        return text.removeprefix(beginning)
    found = re.match(r"\s*" + r"\s*".join(map(re.escape, _unspaced(beginning))), text)
    if found is None:
        return None
    rest = text[found.end() :]
    return rest.lstrip() if beginning[-1].isspace() else rest


def _unspaced(text: str) -> str:
    """Templates trim turns, and respace reasoning."""
    return "".join(text.split())
