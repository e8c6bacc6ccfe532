"""The tags that model families put around their reasoning. An answer counts only after them."""

import re

_NAME = r"(?:\w{1,20}[:_])?(?:think|thinking|thoughts?|reason|reasoning|analysis|scratchpad)"
_OPENING = re.compile(
    rf"<{_NAME}>|\[think\]|◁think▷|<\|(?:begin_of_thought|start_thinking|inner_prefix|think)\|>"
    r"|<\|channel\|>analysis(?:<\|message\|>)?|<\|channel>thought",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    rf"</{_NAME}>|\[/think\]|◁/think▷|<\|(?:end_of_thought|end_thinking|inner_suffix|/think|content)\|>"
    r"|<\|channel\|>final(?:<\|message\|>)?|assistantfinal|<channel\|>",
    re.IGNORECASE,
)
# Tags that are made of a special token and a plain word.
_CHANNEL_TOKENS = ("<|channel|>", "<|channel>")
_LONGEST_PREFILL = 200


def after_reasoning(response: str) -> str:
    """What follows the reasoning. Nothing does while a tag is still open."""
    visible = _CLOSING.split(response)[-1]
    return "" if _OPENING.search(visible) else visible


def tag_left_open(prompt: str) -> str:
    """The opening tag that ends `prompt`, which its responses will therefore lack. Empty if there is none.

    The reasoning's first words may follow on the next line. A tag inside a sentence is only an instruction.
    """
    ending = _CLOSING.split(prompt.rstrip()[-_LONGEST_PREFILL:])[-1]
    tags = (tag for tag in _OPENING.finditer(ending) if re.fullmatch(r"(?:\n[^\n<]+)?", ending[tag.end() :]))
    # In verl's dumps, only the next speaker's name shows that the user's message ended at the tag.
    prefills = (tag[0] for tag in tags if not ending[tag.end() :].strip().lower().startswith(("assistant", "model")))
    return next(prefills, "")


def marks_reasoning(special_token: str) -> bool:
    """Whether a tokenizer's special token is needed to tell reasoning from the answer."""
    is_tag = _OPENING.fullmatch(special_token) or _CLOSING.fullmatch(special_token)
    return bool(is_tag) or special_token in _CHANNEL_TOKENS
