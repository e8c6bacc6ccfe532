"""`eval` and `precompute` with a model, or with verl's own scorer and loader."""

import shutil
from functools import partial

import pytest
from omegaconf import OmegaConf

from retain_grpo import PromptMemoryBank
from retain_grpo.evaluation.pipeline import Run
from retain_grpo.evaluation.rollouts import GenerationSettings, Response, RolloutGenerator
from retain_grpo.grading.graders import Grader
from retain_grpo.grading.problem import Problem
from retain_grpo.training.config.description import _describe_reward
from support.paths import INPUTS
from support.saved import grade_saved
from support.scripted import row, write_rows

SHAPED = ("--reward_fn", INPUTS / "shaped_reward.py")


pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.fixture
def grade(cli, tmp_path):
    return partial(grade_saved, cli, tmp_path)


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
        ("dict_gold.jsonl", ["--grader", "verl"], [1, 1]),
        ("verl_dump.jsonl", ["--grader", "verl", "--data_source", "lighteval/MATH"], [1, 2]),
    ],
)
def test_files_from_the_field_under_verls_scorer(grade, name, flags, right):
    assert grade(name, *flags)[0] == right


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
    assert grader.describe() == _describe_reward(config) != Grader(str(source)).describe()


def test_precompute_banks_the_reward_and_counts_successes(cli, model_says, tmp_path):
    data = write_rows(tmp_path / "a.parquet", [row("a", truth="2"), row("b", truth="3")])
    flags = [*model_says("2", "77"), "--train_file", data, "--output", tmp_path / "bank.json"]
    assert "mean 0.245, 0 mastered, 1 never solved" in cli("precompute", *flags, *SHAPED)[1]
    assert "mean 0.245, 0 mastered, 2 never solved" in cli("precompute", *flags, *SHAPED, "--success_key", "null")[1]
    flags.append("--overwrite")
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
    assert "Responses: 6 right" in cli(*flags, "--success_key", "null", "--success_threshold", 0, "--overwrite")[1]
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
