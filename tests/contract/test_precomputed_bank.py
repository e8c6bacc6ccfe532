"""From `precompute`'s bank to the first step of a run."""

import json

import pyarrow.parquet as pq
import pytest

from retain_grpo import PromptMemoryBank, RetainError
from retain_grpo.data.keys import identify
from retain_grpo.generation.interface import Sample
from retain_grpo.generation.transformers_engine import TransformersEngine
from retain_grpo.store import right_responses
from support import scripted
from support.launches import N
from support.oracle import Oracle
from support.paths import SAMPLES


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


TRUTHS = {"a:": "4", "b:": "4", "c:": "5"}
ROWS = [scripted.row(prompt, truth, index=index, text=prompt) for index, (prompt, truth) in enumerate(TRUTHS.items())]
# Each prompt's responses. One that starts with y is right, and one that ends in ... was cut off.
SAID = {"a:": ["y1", "y2", "n", "y..."], "b:": ["n", "y345", "n", "n"], "c:": ["n", "n", "n", "y..."]}


@pytest.fixture
def from_bank(launch, cli, tiny, tiny_model, tmp_path, monkeypatch, no_workers):
    """Precomputes a bank of `SAID`. Returns a function that starts a run from it, and gives its kept texts."""

    def generate(_self, requests, _sampling):
        def sample(text):
            cut = text.endswith("...")
            return Sample(tiny.tokenizer.encode(text) + [tiny.tokenizer.eos_token_id] * (not cut), cut)

        return [list(map(sample, SAID[tiny.tokenizer.decode(each.prompt_ids)])) for each in requests]

    monkeypatch.setattr(TransformersEngine, "generate", generate)
    reward = tmp_path / "reward.py"
    reward.write_text("def compute_score(solution_str, **_): return float(solution_str.startswith('y'))")
    bank = tmp_path / "bank.json"
    flags = ["--train_file", scripted.write_rows(tmp_path / "prompts.parquet", ROWS), "--reward_fn", reward]
    assert cli("precompute", "--model_dir", tiny_model, "--output", bank, "--n", N, *flags)[0] == 0

    def start(overrides=""):
        settings = f"algorithm.memory_bank_init_path={bank} reward.custom_reward_function.path={reward}"
        run = launch(ROWS, overrides=f"{settings} algorithm.rescue=true {overrides}", custom_reward=False).begin()
        assert run.pre_initialised == []
        kept = [run.run.memory.kept[key] for key in run.run.memory.kept]
        texts = (
            tiny.tokenizer.decode([*each.prompt_ids, *each.response_ids], skip_special_tokens=True) for each in kept
        )
        return {text: each.pass_rate for text, each in zip(texts, kept, strict=True)}

    return start


def test_a_run_from_it_keeps_each_prompts_last_whole_success(from_bank, caplog):
    assert from_bank() == {"a:y2": 0.75, "b:y345": 0.25}
    assert "scored otherwise" not in caplog.text


def test_their_tokens_go_to_the_disk_as_they_are_read(from_bank, monkeypatch, tmp_path):
    monkeypatch.setattr("retain_grpo.store.run_folder.HELD_BYTES", 1)
    assert list(from_bank()) == ["a:y2", "b:y345"]
    assert len(list(tmp_path.glob("run/kept_responses/*.tokens"))) == 2


def test_a_success_that_luck_explains_is_left_out(from_bank):
    # A guess at a or b is right half the time. Of four guesses, 3 or more are with chance 5/16, and 2 with 11/16.
    assert list(from_bank("algorithm.keep_max_luck=0.4")) == ["a:y2"]


def test_four_samples_do_not_count_as_eight_under_retain_grpo(from_bank):
    # Of eight guesses, 5 or more are right with chance 0.36, and 4 or more with 0.64. Prompt a has shown only 3.
    assert from_bank("algorithm.keep_max_luck=0.4 algorithm.adv_estimator=retain_grpo") == {}


def test_a_response_that_the_run_could_not_hold_is_left_out(from_bank, caplog):
    assert list(from_bank("data.max_response_length=3")) == ["a:y2"]
    assert "1 right responses" in caplog.text


def test_responses_under_another_chat_template_are_left_out(from_bank, caplog):
    assert from_bank("+data.apply_chat_template_kwargs.thinking=false") == {}
    assert "only its means are used" in caplog.text


def test_a_changed_reward_scores_the_responses_again(from_bank, tmp_path):
    (tmp_path / "reward.py").write_text("def compute_score(solution_str, **_): return float(solution_str == 'y2')")
    assert list(from_bank()) == ["a:y2"]


def test_a_bank_that_was_copied_without_its_responses_is_refused(from_bank, tmp_path):
    (tmp_path / "bank.right.parquet").unlink()
    with pytest.raises(RetainError, match=r"bank\.right\.parquet is missing"):
        from_bank()


def test_version_1_of_the_right_responses_opens_and_damage_is_named(tmp_path):
    bank = PromptMemoryBank.load(SAMPLES / "v1/precomputed.json")
    (response,) = right_responses.read(SAMPLES / "v1/precomputed.json", bank)[1]
    assert (response.response_ids.tolist(), response.reward, response.pass_rate) == ([24, 1], 1, 0.75)
    table = pq.read_table(SAMPLES / "v1/precomputed.right.parquet")
    pq.write_table(table.set_column(3, "reward", [[0.5]]), tmp_path / "a.right.parquet")
    with pytest.raises(RetainError, match="is damaged"):
        list(right_responses.read(tmp_path / "a.json", bank)[1])
    bank.measured_with["model"] = "another"
    with pytest.raises(RetainError, match="with another bank"):
        right_responses.read(SAMPLES / "v1/precomputed.json", bank)
