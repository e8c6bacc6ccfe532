"""`convert` makes the prompt and the gold answer that a person would read from each row."""

import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from retain_grpo.tables.problem_reader import read_problems
from retain_grpo.tables.rows import read_rows
from support.paths import INPUTS

MATH = "HuggingFaceH4/MATH-500"
LETTER = "\n\nAnswer with the letter of the right option."


@pytest.fixture
def convert(cli, tmp_path):
    """Takes an input's name, or rows. Returns each (prompt, gold), or None after a refusal; and stderr."""

    def run(source, *flags, data_source=MATH):
        path = INPUTS / source if isinstance(source, str) else source
        if isinstance(source, list):
            path = tmp_path / "rows.jsonl"
            path.write_text("\n".join(map(json.dumps, source)))
        output = tmp_path / "out.parquet"
        output.unlink(missing_ok=True)
        flags = ["--data_source", data_source, "--output", output, "--instruction", "", *flags]
        status, _, error = cli("convert", path, *flags)
        assert status == (0 if output.exists() else 2)
        if status:
            return None, error
        rows = pq.read_table(output).to_pylist()
        return [(row["prompt"][-1]["content"], row["reward_model"]["ground_truth"]) for row in rows], error

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "body_dropped.jsonl",
            [
                ("A shelf holds 11 jars and a crate holds 6.\n\nHow many jars are there?", "17"),
                ("A van carries 20 jars and 3 break.\n\nHow many jars are there?", "17"),
            ],
        ),
        ("instruction_dropped.jsonl", [("Add the numbers.\n\n3, 4", "7"), ("Multiply the numbers.\n\n3, 4", "12")]),
        (
            "choices_dropped.jsonl",
            [
                (f"Which of these is prime?\n\nA. 21\nB. 33\nC. 37\nD. 49{LETTER}", "C"),
                (f"Which of these is a cube?\n\nA. 64\nB. 50\nC. 18\nD. 12{LETTER}", "A"),
            ],
        ),
        ("content_parts.jsonl", [("2+2?", "4")]),
        ("dollar_gold.jsonl", [("Half of one third?", r"\frac{1}{6}"), ("Two to the fortieth, as a power?", "2^{40}")]),
        ("two_boxes.jsonl", [("Solve x^2=4", "2, -2")]),
        ("leading_zeros.jsonl", [("6*7?", "0011")]),
        ("decimal_point.tsv", [("What is 9/8?", "1.125")]),
        ("from_value_turns.json", [("How many edges has a cube?", "12"), ("What is 19 plus 23?", "42")]),
        ("pandas_columns.json", [("1+1?", "2"), ("2+2?", "4")]),
    ],
)
def test_files_from_the_field(convert, name, expected):
    problems, shown = convert(name)
    assert problems == expected
    assert expected[0][0].splitlines()[0] in shown and f"gold answer is\n    {expected[0][1]}\n" in shown
    assert "not used" not in shown


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["A)7", "B)8"], "correct": "B"},
        {"options": "A) 7 B) 8", "Answer": "(b)"},
        {"options": {"A": "7", "B": "8"}, "label": "B"},
        {"choices": {"text": ["7", "8"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "A", "text": "7"}, {"label": "B", "text": "8"}], "answer": "B"},
        {"choices": "['7' '8']", "answer": "1"},
        {"choices": [7, 8], "answer": 8},
        {"option1": 7, "option2": 8, "answer": "2"},
        {"choice_0": 7, "choice_1": 8, "label": 1},
        {"opa": 7, "opb": 8, "answer": "B"},
        {"option_a": 7, "option_b": 8, "answer": 2},
    ],
)
def test_options_in_each_layout(convert, columns):
    assert convert([{"question": "Even?"} | columns])[0] == [(f"Even?\n\nA. 7\nB. 8{LETTER}", "B")]


def test_the_whole_file_decides_how_an_answer_names_its_option(convert):
    def golds(*answers):
        rows = [{"question": f"q{n}", "choices": ["2", "3", "40"], "answer": gold} for n, gold in enumerate(answers)]
        problems, error = convert(rows)
        return "".join(gold for _, gold in problems) if problems else error

    assert [golds("2", "0"), golds("2", "40"), golds(2, 3, 1)] == ["CA", "AC", "BCA"]
    assert "do not all name one option" in golds(0, 3)
    assert "counted from 1" in convert([{"question": "q", "choices": ["x", "y"], "answer": 1}])[1]


def test_unused_text_columns_are_named_and_flags_choose_among_them(convert):
    rows = [{"Story": "Ann has 3.", "question": "How many?", "answer": "three", "Result": "3", "hint": None}]
    rows.append(rows[0] | {"Story": "Bo has 3.", "hint": "Count."})
    assert "not used: Story, hint." in convert(rows)[1]
    assert convert(rows, "--question_column", "story", "--answer_column", "Result")[0][0] == ("Ann has 3.", "3")
    problems, shown = convert(rows, "--prompt_template", r"{Story}\n{question} Use \text{cm} and \boxed{}. {hint}")
    assert problems[1] == ("Bo has 3.\nHow many? Use \\text{cm} and \\boxed{}. Count.", "three")
    assert "not used" not in shown
    assert "{storey}, which is no column" in convert(rows, "--prompt_template", "{storey}")[1]
    assert "missing a column named one of gold" in convert(rows, "--answer_column", "gold")[1]


@pytest.mark.parametrize(("other", "gold"), [("0.5", "1.125"), ("2500", "1.125"), ("7", None), ("0,5", None)])
def test_between_semicolons_the_other_answers_settle_what_a_point_means(convert, tmp_path, other, gold):
    (tmp_path / "a.csv").write_text(f"problem;answer\na;1.125\nb;{other}\n")
    problems, error = convert(tmp_path / "a.csv")
    assert problems[0] == ("a", gold) if gold else "which mark is the decimal point" in error


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"question": "Double it.", "input": 21}, "Double it.\n\n21"),
        ({"instruction": "Double it.", "input": 21}, "Double it.\n\n21"),
        ({"question": "Double 21.", "input": "user: Double 21. assistant:"}, "Double 21."),
        ({"paragraph": "Take 21.", "question": "Double it."}, "Take 21.\n\nDouble it."),
        ({"prompt": [{"type": "text", "text": "Double 21."}]}, "Double 21."),
        ({"prompt": [{"role": "user", "content": {"type": "text", "text": "Double 21."}}]}, "Double 21."),
    ],
)
def test_the_whole_problem_reaches_the_prompt_as_text(convert, columns, prompt):
    assert convert([columns | {"answer": 42}])[0] == [(prompt, "42")]


def test_signs_that_part_of_a_problem_is_elsewhere(convert):
    rows = [{"question": "Double x.", "x": x, "answer": 2 * x} for x in (1, 2)]
    assert "1 prompts each have several gold answers" in convert(rows)[1]
    assert "several gold answers" not in convert(rows, "--prompt_template", "Double {x}.")[1]
    problems, error = convert([{"question": "<image> How many?", "file_name": "a.png", "answer": 3}])
    assert problems is None and "this row has <image>" in error


def test_a_prompt_ends_on_the_users_turn_which_holds_the_instruction(convert, tmp_path):
    def prompts():
        return pq.read_table(tmp_path / "out.parquet")["prompt"].to_pylist()

    convert("empty_assistant_turn.jsonl", "--question_column", "messages", "--instruction", "Box it.")
    assert prompts()[1] == [{"role": "user", "content": "72减19是多少\uff1f\n\nBox it."}]
    turns = [{"from": "system", "value": "Hi."}, {"from": "Human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]
    convert([{"prompt": turns, "answer": 2}])
    assert prompts() == [[{"role": "system", "content": "Hi."}, {"role": "user", "content": "1+1?"}]]


@pytest.mark.parametrize("gold", ["AC", "C, A", ["A", "C"]])
def test_several_right_options_keep_their_options(convert, gold):
    ((prompt, written),), _ = convert([{"question": "Even?", "options": [4, 7, 10], "answer": gold}])
    assert written == "AC" and "C. 10\n\nAnswer with the letters of all the right options" in prompt


def test_an_instruction_may_have_no_input(convert):
    assert convert([{"instruction": "Halve 8.", "input": "", "answer": 4}])[0] == [("Halve 8.", "4")]


@pytest.mark.parametrize(
    ("golds", "flags", "written"),
    [
        (["073", "204", "001"], [], ["73", "204", "1"]),
        (["073", "204"], ["--leading_zeros", "keep"], ["073", "204"]),
        (["011", "101"], [], ["011", "101"]),
        (["073", "02139"], [], ["073", "02139"]),
        (["0011"], ["--leading_zeros", "drop"], ["11"]),
    ],
)
def test_only_the_zeros_that_pad_a_number_are_dropped(convert, golds, flags, written):
    problems, shown = convert([{"problem": f"q{gold}", "answer": gold} for gold in golds], *flags)
    assert [gold for _, gold in problems] == written
    assert ("--leading_zeros" in shown) == (not flags)


def test_a_list_of_answers_is_kept_unless_the_scorer_takes_one(convert):
    problems, shown = convert("list_gold.jsonl")
    assert [gold for _, gold in problems] == ["3.7", r"5.2 \times 10^{4}", "0.125"] and "the first is written" in shown
    rows = [{"problem": "a", "answer": ["$1$", "one"]}, {"problem": "b", "answer": "2"}]
    assert convert(rows, data_source="mine")[0] == [("a", ["1", "one"]), ("b", ["2"])]
    assert convert("dict_gold.jsonl", data_source="searchR1_nq")[0][1][1] == {"target": ["mercury"]}


def test_extra_info_and_a_verl_file_survive_being_saved_as_text(convert, tmp_path):
    convert("extra_info_text.jsonl", data_source="mine")
    original = read_problems(tmp_path / "out.parquet")
    assert [each.extra_info for each in original] == [{"index": 5, "also": ["yellow"]}, {"index": 6, "also": ["-2"]}]
    pd.DataFrame(pq.read_table(tmp_path / "out.parquet").to_pylist()).to_csv(tmp_path / "a.csv")
    assert read_problems(tmp_path / "a.csv") == original


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("image_dropped.jsonl", "text prompts only"),
        ([{"problem": "q", "answer": "1", "image_1": {"path": "a.png"}}], "text prompts only"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}]}], "answer": "1"}], "text prompts only"),
        ([{"problem": "q\ud83d", "answer": "1"}], "line 1, is not valid JSON: unexpected end of hex escape"),
        ([{"problem": "q", "answer": "1\ud83d"}], "line 1, is not valid JSON"),
        ([{"problem": "q", "answer": "1", "extra_info": {"tools": {}}}], "Parquet cannot hold"),
        ([{"problem": "q", "answer": "1", "extra_info": {"seed": 2**70}}], "Parquet cannot hold"),
        ("dict_gold.jsonl", "the gold answer is a structure"),
        ([{"prompt": [{"from": "pupil", "value": "q"}], "answer": "1"}], "a turn is from 'pupil'"),
    ],
)
def test_what_cannot_be_converted_whole_is_refused(convert, source, message):
    problems, error = convert(source)
    assert problems is None and message in error


def test_a_gold_answer_may_be_beyond_64_bits(convert):
    assert convert([{"problem": "q", "answer": 2**70}])[0] == [("q", "1180591620717411303424")]


def test_doctor_says_that_training_needs_chat_messages(cli):
    status, report, _ = cli("doctor", "--train_file", INPUTS / "string_prompt.parquet")
    assert status == 1 and "error: Training needs chat messages" in report


@pytest.mark.parametrize(("source", "form"), [("openai/gsm8k", "####"), ("HuggingFaceH4/MATH-500", "boxed")])
def test_convert_asks_for_the_form_that_verls_scorer_reads(cli, tmp_path, source, form):
    (tmp_path / "a.csv").write_text("problem,answer\nq,073\n")
    assert cli("convert", tmp_path / "a.csv", "--data_source", source, "--output", tmp_path / "a.parquet")[0] == 0
    (written,) = pd.read_parquet(tmp_path / "a.parquet").to_dict("records")
    assert form in written["prompt"][0]["content"]
    assert (written["data_source"], written["reward_model"]["ground_truth"]) == (source, "73")


def test_a_dataset_that_hugging_face_saved_to_disk_is_read(tmp_path):
    from datasets import Dataset

    Dataset.from_dict({"problem": ["a", "b"], "answer": [["1"], ["2", "3"]]}).save_to_disk(tmp_path)
    rows = read_rows(*tmp_path.glob("*.arrow"), is_header=bool)
    assert [(row["problem"], row["answer"]) for _, row in rows] == [("a", ["1"]), ("b", ["2", "3"])]
