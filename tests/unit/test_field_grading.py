"""`eval` on files and reward functions of the kinds that people bring."""

import json
import re
from functools import partial

import pytest

from support.paths import INPUTS, SAMPLES
from support.saved import grade_saved

SHAPED = ("--reward_fn", INPUTS / "shaped_reward.py")


pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def grade(cli, tmp_path):
    return partial(grade_saved, cli, tmp_path)


@pytest.mark.parametrize(
    ("name", "flags", "right"),
    [
        ("list_gold.jsonl", [], [1, 1, 1]),
        ("e_notation.jsonl", [], [1, 1]),
        ("percent.jsonl", [], [1, 1]),
        ("tiny_decimals.jsonl", [], [0, 0]),
        ("unit_in_gold.jsonl", [], [1, 1]),
        ("choice_letter.jsonl", [], [1, 1, 1]),
        ("unboxed_answer.jsonl", [], [1, 1, 0]),
        ("other_think_tags.jsonl", [], [0, 1, 0]),
        ("prefilled_think.jsonl", [], [1]),
        ("letters_commute.jsonl", [], [0, 0]),
        ("empty_last_box.jsonl", [], [1]),
        ("chinese_answer.jsonl", [], [1, 1, 1, 1, 0]),
        ("chinese_or.jsonl", [], [0, 1, 1]),
        ("number_base.jsonl", [], [0, 1]),
        ("mixed_number.jsonl", [], [1, 1, 0]),
        ("ascii_math.jsonl", [], [1, 1, 0]),
        ("batch_reward.jsonl", ["--reward_fn", INPUTS / "batch_reward.py"], [1]),
        ("multi_letter_gold.jsonl", [], [1, 1, 0]),
        ("verl_dump.jsonl", [], [1, 2]),
        ("list_cell.csv", ["--k", 2], [1]),
        ("extra_info_text.jsonl", ["--reward_fn", INPUTS / "extra_info_text.py"], [1, 1]),
        ("shaped_reward.jsonl", SHAPED, [1, 1, 1]),
        ("shaped_reward.jsonl", [*SHAPED, "--success_key", "null", "--success_threshold", 0.9], [1, 1, 1]),
        (
            "shaped_reward.jsonl",
            ["--reward_fn", INPUTS / "reward_kwargs.py", "--reward_kwargs", '{"tolerance": 0}'],
            [1, 1, 1],
        ),
        (
            "shaped_reward.jsonl",
            ["--reward_fn", INPUTS / "reward_kwargs.py", "--reward_kwargs", '{"tolerance": 74}'],
            [1, 2, 2],
        ),
    ],
)
def test_files_from_the_field(grade, name, flags, right):
    assert grade(name, *flags)[0] == right


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("dict_gold.jsonl", [], "2 of 2 gold answers do not pass.*Danube.*is a structure.*mercury"),
        ("dict_gold.jsonl", ["--skip_gold_check"], "failed on every response.*is a structure"),
        ("shaped_reward.jsonl", ["--reward_fn", INPUTS / "reward_kwargs.py"], "tolerance.*--reward_kwargs"),
        ("shaped_reward.jsonl", ["--reward_kwargs", '{"tolerance": 0}'], "Give it with --reward_fn"),
        ("shaped_reward.jsonl", [*SHAPED, "--success_key", "null"], "3 of 3 gold answers do not pass"),
        ("body_dropped.jsonl", [], "--response_column"),
    ],
)
def test_what_would_score_zero_in_silence_is_refused(grade, name, flags, message):
    right, error = grade(name, *flags)
    assert right is None and re.search(message, error)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--success_key", "correct", "--success_threshold", 0.9], "never returned --success_key correct"),
        (["--success_threshold", 0.9], "--success_threshold did nothing"),
        (["--success_key", "null", "--skip_gold_check"], "Scores vary, up to 0.98"),
        (["--temperature", 0], "these do nothing: --temperature."),
    ],
)
def test_a_setting_that_has_no_effect_is_named(grade, flags, warning):
    assert warning in grade("shaped_reward.jsonl", *SHAPED, *flags)[1]
    assert "warning" not in grade("shaped_reward.jsonl", *SHAPED)[1]


def test_real_responses_clear_ground_truths_that_are_no_answers(grade, tmp_path):
    (tmp_path / "length.py").write_text(
        "def compute_score(solution_str, ground_truth, **_): return len(solution_str) == 100 * int(ground_truth)"
    )
    rows = [{"problem": f"{size}00 letters", "answer": size, "response": "x" * 100} for size in (1, 2)]
    assert grade(rows, "--reward_fn", tmp_path / "length.py")[0] == [1, 0]
    assert grade(rows[1:], "--reward_fn", tmp_path / "length.py")[0] is None


def test_unanswered_responses_and_unreadable_golds_are_counted_apart(grade):
    rows = [
        {"problem": "a", "answer": "7", "responses": ["<think>7", "I have no idea of it.", r"\boxed{8}", r"\boxed{7}"]},
        {"problem": "b", "answer": r"\frac{1}{", "responses": [r"\boxed{1}"] * 4},
    ]
    right, shown = grade(rows)
    assert right == [1, 0]
    assert "Cut off: unknown. Guessed: 0.0%. Unanswered: 25.0%. Gold answers compared as text: 1." in shown
    assert "25% of the responses have no answer" in shown and "They include \\frac{1}{" in shown


def test_padding_in_a_dump_is_skipped_and_other_bodies_are_other_problems(grade):
    dump = [{"input": "q", "output": r"\boxed{1}", "gts": "1", "uid": uid} for uid in ("u_0_0", "pad3f_0_0")]
    assert grade(dump)[0] == [1]
    rows = [{"body": body, "question": "q", "answer": 1, "text": "1"} for body in "ab"]
    assert grade(rows, "--response_column", "text")[0] == [1, 1]


def test_saved_responses_may_name_an_option_by_its_letter_or_its_text(grade):
    row = {"question": "Prime?", "choices": ["21", "37"], "answer": "37"}
    assert grade([row | {"responses": [r"\boxed{B}", r"\boxed{37}", r"\boxed{A}", r"\boxed{21}"]}])[0] == [2]
    assert grade([row | {"responses": ["37", "21"]}], *SHAPED)[0] == [1]
    crossed = {"question": "Which?", "choices": ["B", "A"], "answer": "A", "responses": [r"\boxed{B}"]}
    assert grade([crossed])[0] == [0]


def test_an_async_function_keeps_its_event_loop(grade, tmp_path):
    (tmp_path / "judge.py").write_text(
        "import asyncio\n"
        "loops = set()\n"
        "async def compute_score(solution_str, ground_truth, **_):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    return len(loops) == 1 and solution_str == ground_truth\n"
    )
    assert grade("shaped_reward.jsonl", "--reward_fn", tmp_path / "judge.py")[0] == [1, 1, 1]


def test_a_saved_record_of_the_wrong_shape_is_refused_with_its_line(grade):
    header, record = map(json.loads, (SAMPLES / "v1/evaluation.responses.jsonl").read_text().splitlines())
    assert "line 2: the field 'responses' is not valid" in grade([header, record | {"responses": "7777"}])[1]
    del record["tokens"]
    assert "line 2: the field 'tokens' is not valid" in grade([header, record])[1]


def test_an_answer_in_words_is_no_guess_though_digits_come_before_it(grade):
    right, shown = grade("word_answer_guessed.jsonl")
    assert right == [1, 1] and "Guessed: 0.0%" in shown and "warning" not in shown


@pytest.mark.parametrize(
    ("gold", "stated", "right", "guessed"),
    [
        ("No", "Yes", 0, 0),
        (r"\text{Paris}", "Paris", 1, 0),
        ("red and blue", "red and green", 0, 0),
        (["five", "5"], "five", 1, 0),
        (["B", "Paris"], "London", 0, 0),
        ("B", "option B", 1, 0),
        (["B", "37"], "option C", 0, 0),
        ("37", "right", 1, 100),
        (["B", "37"], "right", 1, 100),
    ],
)
def test_the_prose_is_searched_only_where_the_stated_words_settle_nothing(grade, gold, stated, right, guessed):
    found, shown = grade([{"question": "Which?", "answer": gold, "response": f"Take 37. The answer is {stated}."}])
    assert found == [right] and f"Guessed: {guessed}.0%" in shown


def test_an_answer_in_words_votes_for_its_words(grade, tmp_path):
    responses = [f"It has {sides} sides. The answer is {word}." for sides, word in ((3, "No"), (4, "Yes"), (5, "Yes"))]
    grade([{"question": "Is it round?", "answer": "No", "responses": responses}], "--k", 3)
    (dataset,) = json.loads((tmp_path / "graded.json").read_text())["datasets"].values()
    assert dataset["majority_at_k"]["maj@3"] == 0


def test_a_gold_answer_may_be_a_closing_bracket(grade):
    assert grade("brace_gold.jsonl")[0] == [1, 1]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("}", ["<answer>}</answer>", r"So \boxed{\}}.", "Answer: }"], ["<answer>{</answer>", "Answer: } }"]),
        ("{", ["<answer> { </answer>", r"So \boxed{\{}."], ["<answer>{}</answer>", r"So \boxed{\}}."]),
        ("] }", ["<answer>] }</answer>", r"So \boxed{]\}}."], ["Answer: } ]", r"So \boxed{]}."]),
        ("{}", ["Answer: {}", r"So \boxed{\{\}}."], ["Answer: }"]),
        ("?", ["The answer is ?"], ["The answer is !"]),
    ],
)
def test_a_gold_answer_of_marks_alone_passes_the_check_and_only_its_own_responses(grade, gold, right, wrong):
    rows = [{"question": text, "answer": gold, "response": text} for text in right + wrong]
    assert grade(rows)[0] == [1] * len(right) + [0] * len(wrong)
