"""Evaluations, their responses and their journals open in every version."""

import json

import pytest

from retain_grpo.evaluation.rollouts import GenerationSettings, RolloutGenerator
from retain_grpo.runs.evaluation_file import read_evaluation
from retain_grpo.store.provenance import digest
from support.paths import SAMPLES

pytestmark = pytest.mark.usefixtures("no_workers")


def regraded(cli, tmp_path, version):
    """A sample's stored dataset, and the one that its responses give today."""
    responses = SAMPLES / f"v{version}/evaluation.responses.jsonl"
    flags = ["--reward_fn", "pkg://retain_grpo.demo.reward", "--output", tmp_path / "again.json"]
    cli("eval", "--generations", responses, *flags)
    paths = (SAMPLES / f"v{version}/evaluation.json", tmp_path / "again.json")
    return [read_evaluation(path)["datasets"]["sums"] for path in paths]


def test_version_2_opens_and_its_responses_grade_to_the_same_result(cli, tmp_path):
    stored, again = regraded(cli, tmp_path, 2)
    assert stored["pass_at_k"]["pass@1"] == 0.75
    del again["responses"]["guessed"], again["responses"]["guessed_right"]
    for row in again["per_problem"]:
        del row["truncated"]
    assert stored == again


def test_version_3_opens_and_its_responses_grade_to_the_same_result(cli, tmp_path):
    stored, again = regraded(cli, tmp_path, 3)
    assert stored == again and [(row["c"], row["truncated"]) for row in stored["per_problem"]] == [(3, 1), (0, 1)]


def test_a_journal_of_version_1_is_found_and_resumed(cli, tiny_model, tmp_path, monkeypatch):
    """A journal is named after its settings, so they must stay the ones that version 1 wrote."""
    record = json.loads((SAMPLES / "v1/evaluation.responses.jsonl").read_text().splitlines()[1])
    record["id"] = digest(["3+4=", "7"], 8)
    settings = {
        "model_dir": str(tiny_model), "n": 4, "max_tokens": 2048, "temperature": 1.0, "top_p": 1.0, "top_k": -1,
        "seed": 0, "backend": "transformers", "max_model_len": None, "max_prompt_length": None, "chat_template": None,
        "chat_template_kwargs": {}, "engine_kwargs": {}, "instruction": "", "trust_remote_code": False,
    }  # fmt: skip
    settings["measured_with"] = RolloutGenerator(GenerationSettings(**settings)).measured_with("math_verify", None)
    settings["problems"] = digest({"sums": [record["id"]]})
    header = {"format": "retain-grpo-responses", "version": 1, "settings": settings}
    (tmp_path / f"e.{digest(settings)}.partial.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(record)}\n")
    (tmp_path / "sums.jsonl").write_text('{"problem": "3+4=", "answer": 7}')
    monkeypatch.setattr(RolloutGenerator, "running", lambda _: pytest.fail("the model was loaded"))
    flags = ["--datasets", tmp_path / "sums.jsonl", "--n", 4, "--instruction", "", "--output", tmp_path / "e.json"]
    flags += ["--max_tokens", 2048]
    assert (
        "Responses: 3 right, 1 wrong" in cli("eval", "--model_dir", tiny_model, "--backend", "transformers", *flags)[1]
    )
