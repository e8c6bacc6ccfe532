"""The report reads what verl's own code writes, and verl's own code reads what the report exports."""

import pytest
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import create_rl_dataset
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from retain_grpo.data.keys import identify
from retain_grpo.data.prompts import PromptTable
from support.reports import data_row
from support.scripted import write_rows


@pytest.mark.parametrize("trainer", [RayPPOTrainer, PPOTrainer])
def test_from_verls_dumps_to_protect_files(report, tiny_model, tmp_path, trainer):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    rows = [data_row(text) | {"extra_info": {"index": index}} for index, text in enumerate(["3+4=", "13+4="])]
    chats = (tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False) for row in rows)
    inputs = [tokenizer.decode(tokenizer.encode(chat), skip_special_tokens=True) for chat in chats for _ in range(8)]
    for step, scores in enumerate([[1.0] * 16, [1.0] * 16, [1.0] * 8 + [0.0] * 8], start=1):
        trainer._write_generations(inputs, ["7"] * 16, ["7"] * 16, scores, {"acc": scores}, tmp_path / "run", step)

    exported = tmp_path / "forgotten.parquet"
    report(tmp_path / "run", "--data", write_rows(tmp_path / "train.parquet", rows), "--export_forgotten", exported)
    config = OmegaConf.create({"cache_dir": str(tmp_path / "cache"), "filter_overlong_prompts": False})
    dataset = create_rl_dataset([str(exported)], config, tokenizer, None)
    assert PromptTable.of_dataset(dataset, config).keys == [identify(rows[1]).key]
