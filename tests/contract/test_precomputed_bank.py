"""From `precompute`'s bank to the first step of a run."""

import json

import pytest

from retain_grpo.data.keys import identify
from support import scripted
from support.launches import N
from support.oracle import Oracle


def test_it_starts_training_with_full_coverage_and_no_pre_init(launch, cli, tiny_model, tmp_path, caplog, no_workers):
    rows = [scripted.row(f"p{right}:", str(right), index=right, text=f"p{right}:") for right in (8, 4, 2, 0)]
    data = scripted.write_rows(tmp_path / "prompts.parquet", rows)
    bank = tmp_path / "bank.json"
    flags = ["--model_dir", tiny_model, "--train_file", data, "--output", bank, "--n", N, "--max_tokens", 3]
    assert cli("precompute", *flags, "--reward_fn", "pkg://support.scripted")[0] == 0

    run = launch(rows, overrides=f"algorithm.memory_bank_init_path={bank} data.max_response_length=3").begin()
    assert "covers 4 of 4 training prompts" in caplog.text
    assert "measured with a different" not in caplog.text
    assert run.pre_initialised == []

    oracle = Oracle(N)
    records = map(json.loads, (tmp_path / "bank.responses.jsonl").read_text().splitlines()[1:])
    oracle.step(
        (record["problem"], scripted.score(record["problem"], record["ground_truth"], response))
        for record in records
        for response in record["responses"]
    )
    texts = [each["extra_info"]["text"] for each in rows]
    rollouts = [(text, reward) for text in texts for reward in (1, 0, 1, 0)]
    advantage = oracle.step(rollouts)
    run.observe(rows, [reward for _, reward in rollouts])
    assert run.advantages.tolist() == pytest.approx([advantage(*rollout) for rollout in rollouts])
    keys = [identify(each).key for each in rows]
    assert [run.bank.visits(key) for key in keys] == [2] * 4
    for read, expected in ((run.bank.mean, oracle.mu), (run.bank.initial_mean, oracle.mu0)):
        assert [read(key) for key in keys] == pytest.approx([float(expected[text]) for text in texts], abs=1e-12)
