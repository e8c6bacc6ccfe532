"""Training and precompute give a prompt the same key, also where the rows of a file differ in their keys or types."""

import json

import datasets
import pytest
from omegaconf import OmegaConf
from verl.utils.dataset.rl_dataset import RLHFDataset

from retain_grpo.data.keys import identify
from retain_grpo.data.prompts import PromptTable
from retain_grpo.evaluation.precompute import training_problems
from support.scripted import row

NAMED_TURN = [{"role": "user", "content": "b", "name": "pupil"}]
ROWS = {
    "ordinary": [row("a", "007", index=0), row("b", "4", index=1)],
    "extra_info": [row("a", index=0), row("b", index=1, level="hard")],
    "messages": [row("a", index=0), row("b", index=1) | {"prompt": NAMED_TURN}],
    "contents": [row("a", index=0), row([{"type": "text", "text": "b"}], index=1)],
    "golds": [row("a", "007", index=0), row("b", 1 / 3, index=1), row("c", ["x", "y"], index=2)],
}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("uneven", ROWS)
def test_keys_are_those_of_the_rows_that_verl_trains_on(tmp_path, monkeypatch, uneven, suffix):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    path = tmp_path / "train.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS[uneven])))
    if suffix == ".parquet":
        datasets.Dataset.from_json(str(path)).to_parquet(path := path.with_suffix(suffix))
    config = OmegaConf.create({"filter_overlong_prompts": False})
    dataset = RLHFDataset(str(path), None, config)
    expected = [identify(dataset[position]).key for position in range(len(dataset))]

    assert PromptTable.of_dataset(dataset, config).row_keys == expected
    assert [problem.id for problem in training_problems([path], "prompt")] == expected
    if uneven != "golds":
        assert expected == [identify(each).key for each in ROWS[uneven]]
