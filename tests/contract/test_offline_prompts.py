"""`eval` and `precompute` give a model the prompt and the context that training would."""

import shutil

import pytest
from transformers import AutoTokenizer, DeepseekV4Config

from retain_grpo import RetainError
from retain_grpo.evaluation.rollouts import GenerationSettings, RolloutGenerator
from retain_grpo.tables.problems import Problem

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
