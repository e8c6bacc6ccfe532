"""`eval` on a run's folder."""

import json
import shutil

import pytest

from retain_grpo import PromptMemoryBank
from retain_grpo.demo.tiny_model import TinyModel
from retain_grpo.evaluation.rollouts import Response, RolloutGenerator
from retain_grpo.runs.evaluation_file import read_evaluation

N = 16


@pytest.fixture
def run(tiny_model, tmp_path):
    """Step 10 has lost its weights, and step 300 is still being written."""
    folder = tmp_path / "run"
    for step in (20, 100, 300):
        shutil.copytree(tiny_model, folder / f"global_step_{step}/actor/huggingface")
    (folder / "global_step_10").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_text("100")
    return folder


@pytest.fixture
def sampled(monkeypatch, no_workers):
    """The seed and the question of each call to the model, which forgets `a` at step 100."""
    calls = []

    def generate(self, problems):
        calls.extend((self.settings.seed, problem.text) for problem in problems)
        forgot = "global_step_100" in self.settings.model_dir
        return [[Response("0" if forgot and problem.text == "a" else "7", 1, False)] * N for problem in problems]

    monkeypatch.setattr(RolloutGenerator, "generate", generate)
    return calls


@pytest.fixture
def evaluate(cli, run, sampled, tmp_path):
    (tmp_path / "sums.jsonl").write_text("\n".join(json.dumps({"problem": text, "answer": 7}) for text in "ab"))
    flags = ["--datasets", tmp_path / "sums.jsonl", "--n", N, "--k", 1, "--batch_size", 1]
    return lambda *more, folder=run: cli("eval", "--model_dir", folder, *flags, *more)


def pass_rates(folder):
    results = {path.stem: read_evaluation(path) for path in folder.glob("*.json")}
    return {name: result["datasets"]["sums"]["pass_at_k"]["pass@1"] for name, result in results.items()}


def test_every_finished_checkpoint_gets_its_own_seed_and_they_are_compared(evaluate, cli, run, sampled, tiny_model):
    status, output, error = evaluate("--base_model", tiny_model, "--seed", 5)
    assert (status, pass_rates(run / "eval")) == (0, {"step_0": 1, "step_20": 1, "step_100": 0.5})
    assert [seed for seed, text in sampled if text == "a"] == [5, 25, 105]
    assert "deleted, so they are left out: 10." in error and "as saved, so they are left out: 300." in error
    comparison = cli("compare", *(run / f"eval/step_{step}.json" for step in (0, 20, 100)))[1]
    assert output.endswith(comparison) and "16/16 -> 0/16  a" in comparison


def test_chosen_steps_of_a_run_that_keeps_its_checkpoints_in_a_subfolder(evaluate, run, tmp_path):
    (tmp_path / "outer").mkdir()
    run.rename(tmp_path / "outer/checkpoints")
    assert "0.500" in evaluate("--steps", "last", folder=tmp_path / "outer")[1]
    assert pass_rates(tmp_path / "outer/eval") == {"step_100": 0.5}
    evaluate("--steps", "20,300", "--output", tmp_path / "elsewhere", folder=tmp_path / "outer")
    assert pass_rates(tmp_path / "elsewhere") == {"step_20": 1, "step_300": 1}


def test_it_resumes_within_a_checkpoint_and_keeps_results_whose_weights_are_gone(evaluate, run, sampled, monkeypatch):
    generate = RolloutGenerator.generate

    def stop_at_the_last_batch(self, problems):
        if len(sampled) == 3:
            raise KeyboardInterrupt
        return generate(self, problems)

    with monkeypatch.context() as patch:
        patch.setattr(RolloutGenerator, "generate", stop_at_the_last_batch)
        assert evaluate()[0] == 130
    shutil.rmtree(run / "global_step_20/actor")
    assert "Forgotten: 1." in evaluate()[1]
    assert "Forgotten: 1." in evaluate(folder=run.rename(run.with_name("moved")))[1]
    assert sampled == [(20, "a"), (20, "b"), (100, "a"), (100, "b")]


def test_a_result_of_other_settings_problems_or_weights_is_neither_used_nor_lost(evaluate, run, sampled, tmp_path):
    evaluate("--steps", 100)
    stored = (run / "eval/step_100.json").read_bytes()
    assert "a different temperature." in evaluate("--temperature", 0.5)[2]
    assert "a different set of problems." in evaluate("--prompt_template", "Say {problem}")[2]
    shutil.rmtree(run / "global_step_100/actor")
    TinyModel(seed=1).save(run / "global_step_100/actor/huggingface")
    assert "a different model." in evaluate()[2]
    assert len(sampled) == 2 and (run / "eval/step_100.json").read_bytes() == stored


def test_what_was_cut_off_shows_in_every_table_and_is_not_called_forgotten(evaluate, run, monkeypatch, tiny_model):
    def generate(self, problems):
        late = "global_step_100" in self.settings.model_dir
        texts = {"a": Response("<think>So", 9, True), "b": Response("Adding them up gives us 0 here.", 8, False)}
        return [[texts[problem.text] if late else Response("7", 1, False)] * N for problem in problems]

    monkeypatch.setattr(RolloutGenerator, "generate", generate)
    _, output, error = evaluate("--base_model", tiny_model)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    assert ["100", "2", "0.000", "50.0%", "50.0%", "50.0%", "0"] in rows
    assert ["cut off", "0.0%", "50.0%", "", ""] in rows
    assert ["step_100", "-1.000", "0", "1", "1", "50.0%", "50.0%", "50.0%"] in rows
    assert "50% of the responses were cut off" in error and "50% of the responses mark no answer" in error
    change = json.loads(evaluate("--base_model", tiny_model, "--json")[1])["comparison"]["datasets"]["sums"]
    assert [[each["problem"] for each in change[f"{kind}_problems"]] for kind in ("forgotten", "cut_off")] == [
        ["b"],
        ["a"],
    ]


def test_responses_are_as_long_as_in_the_runs_training(evaluate, run, tiny_model, tmp_path):
    for step, length in ((20, 5), (100, 7)):
        bank = PromptMemoryBank()
        bank.measured_with = {"response_length": length}
        bank.save(run / f"global_step_{step}/prompt_memory_bank.json")
    evaluate("--base_model", tiny_model)
    assert {read_evaluation(path)["settings"]["max_tokens"] for path in (run / "eval").glob("*.json")} == {7}
    _, output, _ = evaluate("--json", "--output", tmp_path / "one.json", folder=run / "global_step_20/actor")
    assert json.loads(output)["settings"]["max_tokens"] == 5


def test_overwrite_replaces_only_the_steps_that_differ(evaluate, run, sampled):
    evaluate("--steps", 20)
    evaluate("--steps", 100, "--temperature", 0.5)
    assert evaluate("--overwrite")[0] == 0
    assert [seed for seed, text in sampled if text == "a"] == [20, 100, 100]
    assert read_evaluation(run / "eval/step_100.json")["settings"]["temperature"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 10], "not 10: 20, 100, 300"),
        (["--output", "result.json"], "must be a folder"),
        (["--base_model", "./nowhere"], "does not exist"),
        (["--model_dir", ".", "--steps", 20], "to be a run's folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sampled(evaluate, sampled, flags, message):
    status, _, error = evaluate(*flags)
    assert (status, sampled) == (2, []) and message in error
