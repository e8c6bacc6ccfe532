"""The report of a run that never had a memory."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest

from retain_grpo.demo.validation import Validation
from retain_grpo.runs import dump_file
from support.reports import (
    FORMULA,
    RIGHT,
    ROWS,
    SCRIPT,
    data_row,
    rendered,
    rollout,
    write_dump,
    write_dumps,
)
from support.scripted import write_rows


def test_figures(report, tmp_path):
    write_dumps(tmp_path / "run" / "rollouts", RIGHT)
    write_dumps(tmp_path / "run" / "elsewhere", {"held out": [8, 8, 0]}, validation=True)
    (run,) = report(tmp_path / "run")
    assert run["verdict"] == "1 of 1 validation prompt was forgotten."
    assert run["details"] == [
        "At least 2 of 5 training prompts were forgotten.",
        "In training, at least 1 fell and recovered.",
    ]
    assert [run[name] for name in ("forgotten", "recovered", "never_solved", "rollouts", "steps")] == [2, 1, 1, 240, 6]
    assert run["forgotten_by_shape"] == {"late": 1, "gradual": 0, "sudden": 1}
    assert [each["text"] for each in run["forgotten_prompts"]] == [rendered(FORMULA), rendered(SCRIPT)]
    assert run["curves"]["batch_pass_rate"] == [right / 40 for right in (32, 31, 22, 15, 24, 14)]
    assert run["curves"]["rollouts"] == [40, 80, 120, 160, 200, 240]
    assert run["no_signal_share"] == 26 / 30
    assert run["held_out"][0]["curves"]["batch_pass_rate"] == [1, 1, 0]


@pytest.mark.parametrize(
    ("right", "n", "said"),
    [
        ([[7, 8, 7]], 8, "The samples are too few to rule out forgetting, and the pass rate stayed at 88%."),
        ([[1, 0]] * 2, 1, "went from 100% to 0% in training, which may be a fall or noise."),
        ([[8, None], [None, 4]], 8, "sampled twice to tell, and the batches' pass rate went from 100% to 50%."),
        ([[0, 0, 0]], 8, "No rollout counts as right, so nothing can be told."),
    ],
)
def test_the_verdict_says_what_it_could_not_tell(report, tmp_path, right, n, said):
    (run,) = report(write_dumps(tmp_path / "run", dict(enumerate(right)), n=n))
    assert run["verdict"].endswith(said) and not run["alarming"]


def test_a_broad_fall_is_named_though_no_one_prompt_shows_it(report, tmp_path):
    right = {f"prompt {number}": [2, 2, number % 2] for number in range(40)}
    (run,) = report(write_dumps(tmp_path / "run", right, validation=True, n=2))
    assert (run["forgotten"], run["pass_rate_fell"]) == (0, True)
    assert run["verdict"] == "The pass rate fell from 100% to 25% in validation."


def test_a_source_that_falls_is_named_when_another_hides_it(report, tmp_path):
    right = {f"old {number}": [2, 0] for number in range(20)} | {f"new {number}": [0, 2] for number in range(20)}
    data = write_rows(tmp_path / "data.parquet", [data_row(text, text[:3]) for text in right])
    (run,) = report(write_dumps(tmp_path / "run", right, validation=True, n=2), "--data", data)
    assert not run["pass_rate_fell"]
    assert run["verdict"] == "'old' fell from 100% to 0% in validation."


def test_steady_runs_are_told_of_no_broad_fall(report, tmp_path):
    rng = np.random.default_rng(0)
    folders = []
    for run in range(20):
        counts = rng.binomial(2, rng.random((50, 1)), (50, 2))
        folders.append(write_dumps(tmp_path / f"run_{run}", dict(enumerate(counts.tolist())), n=2))
    runs = report(*folders)
    assert any(run["last_pass_rate"] < run["first_pass_rate"] - 0.05 for run in runs)
    assert not any(run["pass_rate_fell"] for run in runs)


def test_dumps_may_be_named_and_steps_are_numbers(report, tmp_path):
    folder = write_dumps(tmp_path / "rollouts", {"a": [8] * 10 + [0]})
    (run,) = report("--validation_data_dir", folder)
    assert (run["set"], run["forgotten"], run["held_out"]) == ("validation", 1, [])


def test_padding_and_an_agents_later_outputs_are_not_rollouts(report, tmp_path):
    uids = {"u_0_0": "a", "u_0_1": "a, then a tool's answer", "u_10_0": "a", "pad0f_0_0": ""}
    write_dump(tmp_path / "run", 1, [rollout(text, 1, 1, uid=uid) for uid, text in uids.items()])
    (run,) = report(tmp_path / "run")
    assert (run["prompts"], run["rollouts"]) == (1, 2)
    assert "no prompt was sampled twice" in run["verdict"]


def test_a_prompt_is_its_input_and_ground_truth_wherever_its_rows_stand(report, tmp_path):
    rows = [rollout("a", 1, 1), rollout("b", 1, 0), rollout("a", 1, 0), rollout("a", 1, 0, gts=["8"])]
    write_dump(tmp_path / "run", 1, rows)
    (run,) = report(tmp_path / "run")
    assert (run["prompts"], run["last_pass_rate"]) == (3, 0.5 / 3)


@pytest.mark.parametrize(
    ("fields", "flags", "right"),
    [
        ({"score": 0.9, "acc": True}, [], 1),
        ({"score": 1.1, "acc": 0.0}, [], 0),
        ({"score": 1.1, "acc": 0.0}, ["--success_key", "null"], 1),
        ({"score": 1.8, "acc": 1.0}, ["--reward_range", 0, 2], 1),
        ({"score": 1.0, "acc": 1.0, "reward": 1.0}, ["--reward_range", 0, 2], 0),  # verl's copy of a bare score
        ({"score": 0.5, "acc": 0.5, "uid": "u_0_0"}, ["--success_threshold", 0.5], 1),
        ({"score": 0.2, "acc": 1.0, "overlong": True, "overlong_reward": -0.8}, [], 1),
        ({"score": 0.0, "passed": 1, "entropy": math.nan}, ["--success-key", "passed"], 1),
        ({"score": 1.0, "acc": [0]}, [], 1),
    ],
)
def test_success(report, tmp_path, fields, flags, right):
    write_dump(tmp_path / "run", 1, [rollout("a", 1, 0) | fields])
    assert report(tmp_path / "run", *flags)[0]["last_pass_rate"] == right


@pytest.mark.parametrize(
    ("scores", "flags", "said"),
    [
        ([0.1, 0.9], [], "the best score is 0.9"),
        ([0, 5], [], "reach 5"),
        ([0, 1], ["--success_key", "pased"], "'pased'"),
        ([0, 1], [], "filter_groups"),
    ],
)
def test_doubtful_counts_come_with_a_note(report, tmp_path, scores, flags, said):
    write_dump(tmp_path / "run", 1, [rollout(str(prompt), 1, score) for prompt in range(200) for score in scores])
    (run,) = report(tmp_path / "run", *flags)
    assert said in run["notes"][0]


def test_damaged_lines_and_failed_rewards_are_named_and_never_count_as_wrong(report, tmp_path):
    write_dump(tmp_path / "run", 1, [rollout("a", 1, 1), rollout("a", 1, math.nan)])
    with (tmp_path / "run" / "1.jsonl").open("a") as stream:
        stream.write(json.dumps(rollout("é", 1, 1)) + "\r\n\n" + "[" * 5000 + '\n{"input": "cu\n')
        stream.write(json.dumps(rollout("\ud800", 1, 1, data_source="\udc00")))  # verl could not have written it
    (run,) = report(tmp_path / "run")
    assert (run["rollouts"], run["last_pass_rate"]) == (2, 1)
    assert "no finite score: 1." in run["notes"][0] and "not verl's: 3." in run["notes"][1]
    assert run["notes"][1].endswith("1.jsonl, line 5.")


def test_data_gives_sources_and_the_rows_to_protect(report, tmp_path):
    data = write_rows(tmp_path / "train.parquet", [*ROWS.values()][:-1])
    write_dumps(tmp_path / "run" / "rollouts", RIGHT)
    write_dumps(tmp_path / "run" / "val", {"noisy": [8, 8, 0]})
    (run,) = report(tmp_path / "run", "--data", data, "--export_forgotten", tmp_path / "forgotten.parquet")
    assert [(each["source"], each["forgotten"]) for each in run["sources"]] == [
        ("sums", 1),
        ("(unknown)", 0),
        (ROWS[SCRIPT]["data_source"], 1),
    ]
    assert run["notes"] == ["1 of 5 training prompts are in none of the --data files."]
    assert pq.read_table(tmp_path / "forgotten.parquet").to_pylist() == [ROWS[SCRIPT], ROWS[FORMULA]]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Give a RUN_DIR"),
        (["empty"], "has no prompt history yet, and none of verl's dumps"),
        (["missing"], "missing is not a folder"),
        (["runs"], "give each as a RUN_DIR"),
        (["runs/a", "--validation_data_dir", "empty"], "holds none of verl's dumps"),
        (["runs/a", "runs/b", "--validation_data_dir", "runs/a"], "one folder for each run"),
        (["runs/a", "--reward_range", 1, 0], "lo < hi"),
        (["runs/a", "--export_forgotten", "f.parquet"], "Name those in --data"),
        (["runs/a", "--data", "d.parquet", "--export_forgotten", "d.parquet"], "also an input"),
        (
            ["runs/a", "--data", "d.parquet", "--export_forgotten", "f.parquet"],
            "no training prompt can be named as forgotten",
        ),
        (["runs/a", "--data", "d.parquet", "--export", "f.parquet"], "Give both parts"),
        (["runs/a", "--data", "d.parquet", "--pass_rate", 0, 1], "Give both parts"),
        (["runs/a", "--data", "d.parquet", "--export", "f.parquet", "--pass_rate", 10, 90], "from 0 to 1"),
        (["runs/a", "runs/b", "--data", "d.parquet", "--export", "f.parquet", "--pass_rate", 0, 1], "one RUN_DIR"),
        (
            ["runs/a", "--data", "d.parquet", "--export", "f.parquet", "--pass_rate", 0, 0.5],
            "no training prompt was chosen",
        ),
        (["runs/a", "--data", "d.parquet", "--export", "f.parquet", "--selection", "d.parquet"], "has no `key`"),
        (["long"], "longer than the limit"),
        (["other"], "holds no rollout with a score"),
    ],
)
def test_refusals(cli, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dump_file, "MAX_LINE_BYTES", 1000)
    (tmp_path / "empty").mkdir()
    for name in "ab":
        write_dumps(tmp_path / "runs" / name, {"a": [8]})
    write_dumps(tmp_path / "long", {"a" * 1000: [8]})
    write_dump(tmp_path / "other", 1, [{"text": "a"}])
    write_rows(tmp_path / "d.parquet", [data_row("a")])
    status, _, error = cli("report", *arguments)
    assert status == 2 and said in error


def test_the_demo_reads_validation_as_the_report_does(tmp_path):
    folder = write_dumps(tmp_path / "validation", {"a": [8, 2], "b": [4, 0]}, validation=True)
    with (folder / "2.jsonl").open("a") as stream:
        stream.write(json.dumps(rollout("", 2, 1, uid="pad0_0_0")) + "\n")
    validation = Validation(folder)
    assert sorted(validation.steps()) == [1, 2]
    assert (validation.pass_at_1(1), validation.pass_at_1(2)) == (12 / 16, 2 / 16)
    assert validation.pass_at_1(2, {rendered("a"): "7"}) == 2 / 8
