"""Rewrites the parts of Chinese text that mark or join answers, so that one set of rules reads both languages.

math-verify finds a number only after a space, and knows `or` and `and` only in English.
"""

import re

HAN = "\u4e00-\u9fff"  # for a character class
_FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_MARKS = _FULL_WIDTH | {0x3000: " ", 0x3001: ", ", 0x3002: ".\n"}
_WORDS = (
    (r"[【\[](?:最终|正确)?答案[】\]]|答案(?=[* ]{0,3}:)|(?m:^[#* ]*(?:最终)?答案[* ]*$)", " Answer:"),
    (r"(?:答案|正确的?选项)(?:应该|应当|应|就)?[是为]", " answer is "),
    (r"(?:故|应该?|所以|因此|答案),? ?选择?(?=[ :*$(]*[A-J])", " answer is "),
    (r"选项 ?(?=\(?[A-J])", " option "),
    (rf"或者?(?![{HAN}])", " or "),
    (rf"[和且](?![{HAN}])", " and "),
    (r"根号(?=[\d(])", "√"),
    (r"负(?=\d)", "-"),
    (rf"(?<=[{HAN}])(?=[-\w$\\(√])(?![{HAN}])|(?<=[\w$)%,;])(?<![{HAN}])(?=[{HAN}])", " "),
)


def with_english_marks(text: str) -> str:
    """`text` with ASCII punctuation, English words for "the answer is", "or" and "and", and spaces around formulas."""
    if text.isascii():
        return text
    text = text.translate(_MARKS)
    for chinese, english in _WORDS:
        text = re.sub(chinese, english, text)
    return text
