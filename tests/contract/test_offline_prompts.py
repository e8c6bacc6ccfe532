"""`eval` and `precompute` give a model the prompt and the context that training would."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, DeepseekV4Config

from retain_grpo import PromptMemoryBank, RetainError
from retain_grpo.evaluation.rollouts import GenerationSettings, RolloutGenerator
from retain_grpo.grading.problem import Problem
from support.scripted import row, write_rows

pytestmark = pytest.mark.usefixtures("no_workers")


def test_a_model_with_no_chat_template_is_refused_unless_verl_encodes_its_prompts(tiny_model, tmp_path):
    from verl.utils.tokenizer import deepseek

    marks = [deepseek.BOS_TOKEN, deepseek.USER_TOKEN, deepseek.ASSISTANT_TOKEN, deepseek.EOS_TOKEN]
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()

    def prompt(**arguments):
        settings = GenerationSettings(str(folder), instruction="", chat_template_kwargs=arguments)
        return RolloutGenerator(settings).rendered_prompt(Problem("id", "1+1=", "2"))

    with pytest.raises(RetainError, match=r"has no chat template.*--chat_template"):
        prompt()
    DeepseekV4Config().save_pretrained(folder)
    assert prompt() == "{}{}1+1={}</think>".format(*marks)
    assert prompt(enable_thinking=True) == "{}{}1+1={}<think>".format(*marks)


@pytest.fixture
def short_model(tiny_model, tmp_path):
    """A context of 32 tokens."""
    folder = shutil.copytree(tiny_model, tmp_path / "short")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32}))
    return folder


@pytest.fixture
def sample(cli, short_model, tmp_path):
    """Asks for 64 tokens after a prompt of 19. Returns the longest response, the output file and stderr."""
    data = write_rows(tmp_path / "data.parquet", [row("x" * 19, text="x")])

    def run(command, *flags):
        data_flags = ["--train_file", data] if command == "precompute" else ["--datasets", data, "--skip_gold_check"]
        flags = ["--model_dir", short_model, "--max_tokens", 64, "--reward_fn", "pkg://support.scripted", *flags]
        status, _, error = cli(command, *data_flags, *flags, "--output", tmp_path / "out.json")
        if status:
            return None, None, error
        record = json.loads((tmp_path / "out.responses.jsonl").read_text().splitlines()[1])
        return max(record["tokens"]), tmp_path / "out.json", error

    return run


@pytest.mark.parametrize("command", ["eval", "precompute"])
@pytest.mark.parametrize("flags", [["--max_model_len", 128], ["--engine_kwargs", '{"max_position_embeddings": 128}']])
def test_a_context_above_the_models_own_is_given(sample, command, flags):
    longest, _, error = sample(command, *flags)
    assert longest == 64 and "leaves" not in error


def test_a_context_that_shortens_responses_is_named_and_recorded(sample):
    longest, output, error = sample("precompute")
    assert longest == 13 and "as few as 13 of the 64 tokens" in error
    assert PromptMemoryBank.load(output).measured_with["context"] == 32
    assert json.loads(sample("eval", "--overwrite")[1].read_text())["settings"]["context"] == 32
    assert (
        "context" not in PromptMemoryBank.load(sample("precompute", "--max_tokens", 13, "--overwrite")[1]).measured_with
    )


def test_two_contexts_that_disagree_are_refused(sample):
    _, _, error = sample("eval", "--max_model_len", 128, "--engine_kwargs", '{"max_position_embeddings": 64}')
    assert "context of 128 tokens" in error and "max_position_embeddings" in error
