"""`eval --generations` and `compare` on the files that other tools write."""

import json
from functools import partial

import pandas as pd
import pytest

from support.paths import INPUTS
from support.saved import grade_saved

RIGHT = r"\boxed{7}"
WRONG = r"\boxed{8}"
SUM = {"question": "3+4?", "answer": "7"}

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def grade(cli, tmp_path):
    return partial(grade_saved, cli, tmp_path)


@pytest.fixture
def counts(grade, tmp_path):
    """Each problem's (responses, right ones)."""

    def run(source, *flags):
        right, shown = grade(source, *flags)
        assert right is not None, shown
        (dataset,) = json.loads((tmp_path / "graded.json").read_text())["datasets"].values()
        return [(problem["n"], problem["c"]) for problem in dataset["per_problem"]]

    return run


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("lm_eval_samples.jsonl", "resps", [(1, 1), (1, 0)]),
        ("lighteval_details.parquet", "model_response", [(2, 1), (2, 2)]),
        ("lighteval_details.parquet", "model_response.text.1", [(1, 0), (1, 1)]),
        ("wrapped_results.json", "generated_output", [(1, 1), (1, 1), (1, 0), (1, 1)]),
        ("response_objects.jsonl", "response", [(1, 1), (1, 0), (1, 1), (1, 1)]),
    ],
)
def test_files_of_other_tools(counts, name, column, expected):
    assert counts(name, "--response_column", column) == expected


def test_lightevals_choices_are_gold_answers_and_no_options(counts):
    doc = {"query": "Prime? A. 4 B. 7", "choices": [" A", " B"], "gold_index": [1]}
    assert counts([{"doc": doc, "model_response": {"text": ["Answer: B", "Answer: A", "B"]}}]) == [(3, 2)]


def test_likelihoods_are_not_graded_as_responses(grade):
    row = {"doc": SUM, "target": "7", "resps": [[["-7", "False"]], [["-2.5", "True"]]]}
    assert "`resps` must be a text" in grade([row])[1]


def test_a_completion_has_a_response_for_each_choice_and_says_which_were_cut_off(counts, tmp_path):
    ends = [(RIGHT, "stop"), ("So far", "length"), (None, "length")]
    choices = [{"message": {"role": "assistant", "content": text}, "finish_reason": why} for text, why in ends]
    completion = {"object": "chat.completion", "choices": choices}
    assert counts([SUM | {"response": completion}]) == counts([SUM | {"response": json.dumps(completion)}]) == [(3, 1)]
    assert json.loads((tmp_path / "graded.json").read_text())["datasets"]["rows"]["responses"]["truncated"] == 2


@pytest.mark.parametrize("spell", [json.dumps, str])
def test_a_list_saved_as_text_is_a_list_in_any_file(counts, tmp_path, spell):
    rows = [SUM | {"responses": spell([RIGHT, WRONG, RIGHT])}]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    assert counts(rows) == counts(tmp_path / "a.parquet") == [(3, 2)]


def test_a_response_that_is_json_stays_one_response(counts):
    assert counts([SUM | {"response": '{"text": "3 and 4", "answer": 7}'}]) == [(1, 1)]
    assert counts([{"input": "q", "gts": "7", "output": '["7", "8"]'}])[0][0] == 1


def test_a_label_of_0_or_1_is_the_gold_answer_only_if_nothing_else_is(counts):
    def rows(*labels, **more):
        return [{"question": f"q{label}", "label": label, "response": r"\boxed{1}", **more} for label in labels]

    assert counts(rows(0, 1, solution=RIGHT)) == [(1, 0), (1, 0)]
    assert counts(rows(0, 1)) == counts(rows(0, 1, solution=RIGHT), "--answer_column", "label") == [(1, 0), (1, 1)]
    assert counts(rows(1, 5, solution="Count them.")) == [(1, 1), (1, 0)]


def test_paths_reach_into_records_and_a_refusal_shows_them(grade, counts, tmp_path):
    row = {"item": {"Ask": "3+4?", "key": {"value": 7}}, "runs": [{"out": RIGHT}, {"out": WRONG}]}
    assert "It has: item.Ask, item.key.value, runs.out." in grade([row, row])[1]
    flags = ["--answer_column", "item.key.value", "--response_column", "runs.out"]
    assert counts([row], *flags, "--question_column", "item.ask") == [(2, 1)]
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    assert counts(tmp_path / "a.csv", *flags, "--prompt_template", "Add {item.Ask}") == [(2, 1)]
    assert "It has: item.Ask" in grade([row, row], *flags, "--question_column", "item.asks")[1]


def test_two_lists_of_records_are_refused_by_name(grade):
    rows = [SUM | {"response": RIGHT}]
    assert "several lists of records: before, after." in grade([{"before": rows, "after": rows}])[1]


def test_compare_reads_the_results_of_mempos_script(cli):
    _, output, _ = cli("compare", INPUTS / "mempo_results.before.json", INPUTS / "mempo_results.after.json", "--json")
    change = json.loads(output)["datasets"]["math500"]
    assert (change["n_problems"], change["forgotten"], change["learned"]) == (6, 2, 0)


def conversation(*texts, speakers=("assistant", "tool", "assistant"), fields=("role", "content")):
    return [dict(zip(fields, turn, strict=True)) for turn in zip(speakers, texts, strict=True)]


def test_a_completion_with_tool_calls_is_one_response(counts):
    assert counts("completion_turns.jsonl") == [(2, 2), (2, 1)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (conversation(WRONG, WRONG, RIGHT), (1, 1)),
        (conversation(RIGHT, RIGHT, WRONG), (1, 0)),
        (conversation(None, RIGHT, speakers=("assistant", "tool")), (1, 0)),
        (conversation(RIGHT, "Well done.", speakers=("assistant", "user")), (1, 1)),
        (conversation("3+4?", RIGHT, speakers=("human", "gpt"), fields=("from", "value")), (1, 1)),
        (json.dumps(conversation("", RIGHT, "Answer: 8")), (1, 0)),
        ([conversation("", "7", RIGHT), conversation(WRONG, speakers=["assistant"])], (2, 1)),
        (conversation(RIGHT, WRONG, RIGHT, speakers=["assistant"] * 3), (3, 2)),
    ],
)
def test_of_a_conversation_only_the_assistants_last_turn_is_graded(counts, cell, expected):
    assert counts([SUM | {"completion": cell}]) == [expected]


def test_no_path_makes_samples_of_a_conversations_turns(grade, counts):
    rows = [SUM | {"chat": conversation("", RIGHT, WRONG)}]
    assert "It has: question, answer, chat." in grade(rows)[1]
    right, error = grade(rows, "--response_column", "chat.content")
    assert right is None and "line 1: a path takes `content` from every turn" in error
    for path in ("chat", "chat.-1.content"):
        assert counts(rows, "--response_column", path) == [(1, 0)]
