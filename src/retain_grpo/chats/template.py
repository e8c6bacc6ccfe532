"""Gives turns to a chat template in the form that it reads. Trial chats find that form, so no template is named."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from retain_grpo.chats.turns import REASONING_FIELDS, Call, Turn
from retain_grpo.util.errors import RetainError

# Words that no chat holds, and that no template has a reason to change.
MARKER = "zqxjv"
TRIAL_ANSWER = f"{MARKER}answer"
TRIAL_REASONING = f"{MARKER}reasoning"
_TRIAL_CALL = Call(f"{MARKER}tool", {"key": f"{MARKER}value"}, id="a1b2c3d4e")
_TRIAL_CALLING = Turn("assistant", "", calls=(_TRIAL_CALL,))


@dataclass(frozen=True)
class _Form:
    """The ways in which templates differ in what they expect of a message."""

    typed_parts: bool = False  # content is a list of parts, as for models that also read images
    reasoning_field: bool = False
    flat_calls: bool = False  # a call's name and arguments are not inside `function`
    null_content: bool = False  # a turn that only calls has the content None, and not ""
    arguments_as_text: bool = False

    def message_of(self, turn: Turn) -> dict[str, Any]:
        content: Any = [{"type": "text", "text": turn.text}] if self.typed_parts else turn.text
        if self.null_content and turn.calls and not turn.text:
            content = None
        message = {**turn.others, "role": turn.role, "content": content}
        if turn.reasoning and self.reasoning_field:
            message |= dict.fromkeys(REASONING_FIELDS, turn.reasoning)
        if turn.calls:
            message["tool_calls"] = list(map(self._spelt, turn.calls))
        return message

    def _spelt(self, call: Call) -> dict[str, Any]:
        as_text = self.arguments_as_text
        arguments = json.dumps(call.arguments, ensure_ascii=False, default=str) if as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        spelt = function if self.flat_calls else {"type": "function", "function": function}
        return spelt if call.id is None else {"id": call.id, **spelt}


class ChatTemplate:
    """A tokenizer's chat template, or the Jinja text `custom` in its place, with the `arguments` that prompts get."""

    def __init__(self, tokenizer: Any, custom: str | None, arguments: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._arguments = {"chat_template": custom, **arguments}
        if not (self._arguments["chat_template"] or tokenizer.chat_template):
            raise RetainError(f"{tokenizer.name_or_path} has no chat template, so give the one that the run uses.")
        self._form = self._find_form()

    @property
    def has_reasoning_field(self) -> bool:
        """Whether it writes a turn's `reasoning`. If not, that is left out."""
        return self._form.reasoning_field

    def render(self, turns: Sequence[Turn], arguments: Mapping[str, Any], asking: bool = False) -> str:
        """The turns as text, under a chat's own `arguments`. `asking` adds what precedes the model's next reply."""
        return self._render(self._form, turns, {**arguments, "add_generation_prompt": asking})

    def after_a_reply(self, calls: bool) -> str:
        """What a finished reply gains when the user speaks next or, if it `calls`, a tool."""
        reply = _TRIAL_CALLING if calls else Turn("assistant", TRIAL_ANSWER)
        following = Turn("tool" if calls else "user", "?")
        return self._trial(self._form, reply, following).removeprefix(self._trial(self._form, reply).rstrip())

    def _render(self, form: _Form, turns: Sequence[Turn], arguments: Mapping[str, Any]) -> str:
        messages = list(map(form.message_of, turns))
        try:
            return self.tokenizer.apply_chat_template(messages, **{**self._arguments, **arguments, "tokenize": False})
        except Exception as error:  # a template may raise anything
            raise RetainError(f"the chat template fails on it: {str(error)[:300]}") from None

    def _find_form(self) -> _Form:
        """The plainest form in which each kind of content comes out."""
        answer = Turn("assistant", TRIAL_ANSWER)
        form = _Form()
        if TRIAL_ANSWER not in self._trial(form, answer):
            form = _Form(typed_parts=TRIAL_ANSWER in self._trial(_Form(typed_parts=True), answer))
        reasoned = self._trial(replace(form, reasoning_field=True), replace(answer, reasoning=TRIAL_REASONING))
        form = replace(form, reasoning_field=TRIAL_REASONING in reasoned)
        for flat, null, as_text in product((False, True), repeat=3):
            calling = replace(form, flat_calls=flat, null_content=null, arguments_as_text=as_text)
            text = self._trial(calling, _TRIAL_CALLING)
            # A template that expects JSON text prints an object as Python does.
            if _TRIAL_CALL.name in text and repr(_TRIAL_CALL.arguments) not in text:
                return calling
        return form

    def _trial(self, form: _Form, *turns: Turn) -> str:
        """A question and these turns, or nothing if the template fails on it."""
        try:
            return self._render(form, [Turn("user", "?"), *turns], {"enable_thinking": True})
        except RetainError:
            return ""
