"""Which known chat a logged prompt is, under the templates that models have."""

import itertools

import pytest

from retain_grpo.runs import matching
from retain_grpo.runs.matching import Chat, Matcher


def chatml(*turns):
    return "".join(f"{role}\n{text}\n" for role, text in turns) + "assistant\n"


def with_tokens(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def with_default_system(*turns):
    return chatml(*turns) if turns[0][0] == "system" else chatml(("system", "You are a helpful assistant."), *turns)


def llama(*turns):
    own = turns[0][1].strip() if turns[0][0] == "system" else ""
    said = "".join(f"{role}\n\n{text.strip()}" for role, text in turns if role != "system")
    return f"system\n\nToday Date: 09 Mar 2026\n\n{own}{said}assistant\n\n"


def plain(*turns):
    return "\n".join(text for _, text in turns)


TEMPLATES = [chatml, with_tokens, with_default_system, llama, plain]
QUESTIONS = ["1+2=", "11+2=", "a", " Name a prime\n", "Name a prime\nabove 9", "1\n2", "2\n1", "Is 2<x and x>1?"]
CONVERSATIONS = [
    *([("user", question)] for question in QUESTIONS),
    *([("system", "Be brief"), ("user", question)] for question in QUESTIONS),
    *([("user", "Ready?"), ("assistant", "yes"), ("user", question)] for question in QUESTIONS),
]


def of_data(turns):
    roles, messages = zip(*turns, strict=True)
    return Chat(messages, roles)


def of_history(turns):
    return Chat((plain(*turns),), joined=True)


def matched(chats, logged):
    """The place among the `chats` of each logged prompt's, or None."""
    matcher = Matcher(chats)
    for text in logged:
        matcher.add(text)
    places = {chat: place for place, chat in enumerate(chats)}
    return [places.get(match and match.chat) for match in matcher.matches()]


@pytest.mark.parametrize("known", [of_data, of_history])
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_chat_of_a_mixed_run_is_found(template, known):
    logged = [template(*turns) for turns in CONVERSATIONS]
    assert matched(list(map(known, CONVERSATIONS)), logged) == list(range(len(logged)))


@pytest.mark.parametrize("known", [of_data, of_history])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_run_of_one_prompt_is_matched(template, known):
    chats = list(map(known, CONVERSATIONS))
    assert [matched(chats, [template(*turns)])[0] for turns in CONVERSATIONS] == list(range(len(chats)))


@pytest.mark.parametrize("known", [of_data, of_history])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("longer", ["1{}", "-{}", "{}?", "{} mod 5", "Let x=1.\n{}", "{}\nNow double it."])
def test_one_true_match_shows_that_all_others_have_more_question(longer, template, known):
    questions = [f"{number}*3" for number in range(20, 40)]
    logged = [template(("user", text)) for text in (questions[0], *map(longer.format, questions[1:]))]
    assert matched([known([("user", text)]) for text in questions], logged) == [0, *[None] * 19]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "logged",
    [
        ["11*3"],  # in the middle of a number
        ["2+1*3", "4+5*7"],  # with leftovers that differ
        ["2+1*3", "Name a prime", "Name a square"],  # with one that the other prompts lack
        ["1*3+2", "Name a prime", "Name a square"],
    ],
)
def test_with_no_true_match_a_prompt_that_holds_a_row_is_still_not_that_row(template, logged):
    chats = [of_data([("user", text)]) for text in ("1*3", "5*7")]
    assert matched(chats, [template(("user", text)) for text in logged]) == [None] * len(logged)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_turn_more_makes_another_prompt(template):
    chats = [of_data([("user", question)]) for question in QUESTIONS]
    more = [CONVERSATIONS[len(QUESTIONS)], CONVERSATIONS[-1]]
    logged = [template(*turns) for turns in (*CONVERSATIONS[: len(QUESTIONS)], *more)]
    assert matched(chats, logged) == [*range(len(QUESTIONS)), None, None]


def test_a_row_that_stands_in_the_templates_own_words_spoils_no_other():
    texts = ["You are a helpful", *(f"What is the sum of {number} and 2?" for number in range(10))]
    logged = [with_default_system(("user", text)) for text in ("?", *texts[1:])]
    assert matched([of_data([("user", text)]) for text in texts], logged) == [None, *range(1, 11)]


@pytest.mark.parametrize("other", ["1\nand\n2", "1 2", "12", "2\n1"])
def test_a_historys_lines_are_parted_only_by_a_new_line_or_a_new_turn(other):
    assert matched([of_history([("user", "1\n2")])], [chatml(("user", other))]) == [None]


def test_a_cut_text_must_end_the_prompt():
    chats = [Chat((f"ve {number} jars?",), joined=True, cut=True) for number in (1, 2)]
    logged = [llama(("user", text)) for text in ("Do I have 1 jars?", "Do I have 2 jars? Or 3?")]
    assert matched(chats, logged) == [0, None]


@pytest.mark.parametrize(
    ("text", "logged"),
    [
        ("Compare <image> with <video>.", "user\nCompare  with .\nassistant"),
        ("<image>Count.", "user\n<|vision_start|><|image_pad|><|image_pad|><|vision_end|>Count.\nassistant"),
        ("<|im_start|>user\nAdd 2 and 3.<|im_end|>\n<|im_start|>assistant", "user\nAdd 2 and 3.\nassistant"),
        ("<s>[INST] Add 2 and 3. [/INST]", " Add 2 and 3. "),
        ("Close the tag <b>", "user\nClose the tag <b>\nassistant"),
        ("Close the tag <strong>", "user\nClose the tag <strong>\nassistant"),
        ("Close the tag", "user\nClose the tag\nassistant"),
        ("Cafe\u0301?", "user\nCaf\u00e9?\nassistant"),
    ],
)
def test_a_token_may_be_missing_and_one_that_is_there_decides(text, logged):
    chats = [Chat((each,)) for each in ("Close the tag <a>", "Close the tag <table>", "<image>", text)]
    assert matched(chats, [logged]) == [3]


def test_rows_that_fit_equally_are_in_doubt():
    assert matched([Chat(("Close <a>",)), Chat(("Close <b>",))], ["user\nClose \nassistant"]) == [None]


@pytest.mark.parametrize("known", [of_data, of_history])
@pytest.mark.parametrize(
    "texts",
    [
        *(
            [template.format(a, b) for a in range(100, 160) for b in range(200, 260)]
            for template in ("Compute {}+{}", "a = {}\nb = {}\nGive the sum of a and b.", "{}\n{}")
        ),
        ["\n".join(lines) for lines in itertools.permutations("1234567")],
    ],
)
def test_matching_checks_a_few_chats_however_many_are_alike(monkeypatch, texts, known):
    checked = []
    fit = matching._fit
    monkeypatch.setattr(matching, "_fit", lambda chat, text: checked.append(chat) or fit(chat, text))
    sample = range(0, len(texts), 18)
    logged = [chatml(("user", texts[place])) for place in sample]
    assert matched([known([("user", text)]) for text in texts], logged) == list(sample)
    assert len(checked) < 20 * len(sample)
