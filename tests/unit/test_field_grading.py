"""`eval` and `precompute` on files and reward functions of the kinds that people bring."""

import json
import re
import shutil

import pytest
from omegaconf import OmegaConf

from retain_grpo import PromptMemoryBank
from retain_grpo.evaluation.pipeline import Run
from retain_grpo.evaluation.rollouts import GenerationSettings, Response, RolloutGenerator
from retain_grpo.grading.graders import Grader
from retain_grpo.grading.problem import Problem
from retain_grpo.store import provenance
from support.paths import INPUTS
from support.scripted import row, write_rows

SHAPED = ("--reward_fn", INPUTS / "shaped_reward.py")


pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def grade(cli, tmp_path):
    """Takes an input's name, a path or rows. Returns each problem's right responses, or None; and the output."""

    def run(source, *flags):
        path = INPUTS / source if isinstance(source, str) else source
        if isinstance(source, list):
            path = tmp_path / "rows.jsonl"
            path.write_text("\n".join(map(json.dumps, source)))
        status, output, error = cli("eval", "--generations", path, "--output", tmp_path / "graded.json", *flags)
        if status == 2:
            return None, error
        (dataset,) = json.loads((tmp_path / "graded.json").read_text())["datasets"].values()
        return [problem["c"] for problem in dataset["per_problem"]], output + error

    return run


@pytest.fixture
def model_says(monkeypatch, tiny_model):
    """Makes the model give these responses to every prompt. Returns the flags that name it."""

    def script(*texts):
        group = [Response(text, 1, False) for text in texts]
        monkeypatch.setattr(RolloutGenerator, "generate", lambda _, problems: [group] * len(problems))
        return ["--model_dir", tiny_model, "--n", len(texts)]

    return script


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
        ("dict_gold.jsonl", ["--grader", "verl"], [1, 1]),
        ("verl_dump.jsonl", [], [1, 2]),
        ("verl_dump.jsonl", ["--grader", "verl", "--data_source", "lighteval/MATH"], [1, 2]),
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
    assert "No answer to extract: 25.0% of responses. Gold answers compared as text: 1." in shown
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


def test_a_reward_function_gets_what_verls_own_loader_gives_it(tmp_path):
    from verl.trainer.ppo.reward import get_custom_reward_fn

    source = tmp_path / "echo.py"
    source.write_text("def compute_score(**arguments): return {'score': 0, **arguments}")
    kwargs = {"weights": {"format": 0.5}, "data_source": "overridden"}
    custom = {"path": str(source), "name": "compute_score", "reward_kwargs": kwargs}
    reward = {"custom_reward_function": custom, "reward_model": {"enable": False}, "reward_manager": {"name": "naive"}}
    config = OmegaConf.create({"reward": reward})
    expected = get_custom_reward_fn(config)(
        data_source="mine",
        solution_str="text",
        ground_truth={"a": [1]},
        extra_info={"index": 3, "num_turns": 2, "rollout_reward_scores": {}},
    )
    grader = Grader(str(source), reward_kwargs=kwargs)
    assert grader.grade(Problem("id", "q", {"a": [1]}, None, "mine", {"index": 3}), "text").returned == expected
    assert grader.describe() == provenance._describe_reward(config) != Grader(str(source)).describe()


def test_an_async_function_keeps_its_event_loop(grade, tmp_path):
    (tmp_path / "judge.py").write_text(
        "import asyncio\n"
        "loops = set()\n"
        "async def compute_score(solution_str, ground_truth, **_):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    return len(loops) == 1 and solution_str == ground_truth\n"
    )
    assert grade("shaped_reward.jsonl", "--reward_fn", tmp_path / "judge.py")[0] == [1, 1, 1]


def test_precompute_banks_the_reward_and_counts_successes(cli, model_says, tmp_path):
    data = write_rows(tmp_path / "a.parquet", [row("a", truth="2"), row("b", truth="3")])
    flags = [*model_says("2", "77"), "--train_file", data, "--output", tmp_path / "bank.json"]
    assert "mean 0.245, 0 mastered, 1 never solved" in cli("precompute", *flags, *SHAPED)[1]
    assert "mean 0.245, 0 mastered, 2 never solved" in cli("precompute", *flags, *SHAPED, "--success_key", "null")[1]
    cli("precompute", *flags, "--reward_fn", INPUTS / "reward_kwargs.py", "--reward_kwargs", '{"tolerance": 1}')
    bank = PromptMemoryBank.load(tmp_path / "bank.json")
    assert [bank.mean(key) for key in bank] == [0.5, 0.5]


def test_precompute_warns_of_golds_that_verls_scorer_cannot_pass(cli, model_says, tmp_path):
    data = write_rows(tmp_path / "a.parquet", [row("a", truth=["2"], source="lighteval/MATH")])
    flags = [*model_says(r"\boxed{2}", "3"), "--train_file", data, "--output", tmp_path / "bank.json"]
    assert "1 of 1 gold answers do not pass" in cli("precompute", *flags)[2]


def test_verdicts_survive_resuming_and_saving_and_follow_a_changed_rule(cli, grade, model_says, tmp_path, monkeypatch):
    flags = ["eval", *model_says("2", "77"), "--datasets", INPUTS / "shaped_reward.jsonl", *SHAPED]
    flags += ["--output", tmp_path / "e.json"]
    with monkeypatch.context() as patch:
        patch.setattr(Run, "finish", lambda _: None)  # as a kill at the very end leaves it
        assert "    0+2=" in cli(*flags)[2]
        patch.setattr(RolloutGenerator, "running", lambda _: pytest.fail("the model was loaded again"))
        assert "Responses: 1 right" in cli(*flags)[1]
    assert "Responses: 6 right" in cli(*flags, "--success_key", "null", "--success_threshold", 0)[1]
    right, shown = grade(tmp_path / "e.responses.jsonl", *SHAPED)
    assert right == [1, 0, 0] and "success_key was None and is acc" in shown


def test_reasoning_tags_that_are_special_tokens_reach_our_grader_only(tiny_model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = [*tokenizer.encode("[THINK]1[/THINK]2", add_special_tokens=False), tokenizer.eos_token_id]
    settings = GenerationSettings(str(folder))
    assert RolloutGenerator(settings, keeps_reasoning_tags=True).decode(ids) == "[THINK]1[/THINK]2"
    assert RolloutGenerator(settings).decode(ids) == "12"
