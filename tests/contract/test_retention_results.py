"""Results of the retention benchmark: resuming a file of them, and the figures that are read off them."""

import json
import shutil

import pytest

from retain_grpo.bench.common.arms import arms_of
from retain_grpo.bench.common.results import read_results
from retain_grpo.bench.retention.rate_search import default_rates, grids_to_extend
from retain_grpo.bench.retention.tables import accuracy_table, cost_table
from support.paths import SAMPLES

RELEASED = SAMPLES / "v1" / "retention.json"
SHORT = ["bench", "retention", "--seeds", 0, "--lr", 1e-3, "--epochs", 2]


def run_of(method, lr=1e-3, seed=0, **figures):
    return {"method": method, "n": 8, "lr": lr, "seed": seed, **figures}


def test_a_released_file_is_resumed_whole(cli, tmp_path):
    path = shutil.copy(RELEASED, tmp_path / "runs.json")
    status, out, _ = cli(*SHORT, "--methods", "grpo", "retain", "anchor", "--resume", "--output", path)
    runs = json.loads(path.read_text())["runs"]
    assert status == 0
    assert runs[:2] == [{"n": 8, **run} for run in json.loads(RELEASED.read_text())["runs"]]
    assert [run["method"] for run in runs[2:]] == ["anchor"]
    assert all(f"| {method} " in out for method in ("grpo", "retain", "anchor"))


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        (["--epochs", 3], {}, "of 2 epochs, not 3"),
        (["--task", "two_phase"], {}, "on addition, not two_phase"),
        ([], {"settings": {"rescue": False}}, "retain with other settings"),
        ([], {"method": "grpo"}, "holds a run twice"),
        (["--n", 3], {}, "--n must be one of"),
    ],
)
def test_runs_that_do_not_belong_together_are_refused(cli, tmp_path, flags, change, message):
    document = json.loads(RELEASED.read_text())
    document["runs"][1].update(change)
    path = tmp_path / "runs.json"
    path.write_text(json.dumps(document))
    status, _, error = cli(*SHORT, *flags, "--resume", "--output", path)
    assert status != 0 and message in error
    assert json.loads(path.read_text()) == document


def test_a_kept_policy_gives_the_same_run_and_a_damaged_one_is_named(cli, tmp_path):
    flags = [*SHORT, "--methods", "grpo", "--output", tmp_path / "runs.json", "--policies"]
    curves = []
    for folder in ("first", "copy"):
        assert cli(*flags, tmp_path / folder)[0] == 0
        curves.append(json.loads((tmp_path / "runs.json").read_text())["runs"][0]["curves"]["pass_at_1"])
        shutil.copytree(tmp_path / "first", tmp_path / "copy", dirs_exist_ok=True)
    assert curves[0] == curves[1]
    (policy,) = shutil.copytree(tmp_path / "first", tmp_path / "damaged").iterdir()
    policy.write_bytes(policy.read_bytes()[:100])
    assert f"{policy} is not a policy" in cli(*flags, tmp_path / "damaged")[2]


def timed(method, seconds, pass_at_1):
    curves = {"seconds": seconds, "pass_at_1": pass_at_1, "rollouts": [0, 50, 100], "trained_tokens": [0, 9, 18]}
    return run_of(method, curves=curves, **{name: curve[-1] for name, curve in curves.items()})


def test_costs_are_read_off_the_curves():
    arms = arms_of(
        [
            timed("grpo", [0, 5, 10], [0.4, 0.5, 0.6]),
            timed("slow", [0, 8, 16], [0.4, 0.6, 0.8]),  # 0.65 after 10 s
            timed("quick", [0, 2, 5], [0.4, 0.42, 0.45]),  # GRPO has 0.5 after 5 s
        ]
    )
    assert [row[-4:] for row in cost_table(arms, arms[0]).rows] == [
        ["", "", "", ""],
        ["+5.0", "80%", "50%", "50%"],
        ["-5.0", "never", "never", "never"],
    ]


def test_gains_are_paired_by_seed_and_lapses_are_pooled():
    figures = [("grpo", 0, 0.5, 10), ("grpo", 1, 0.1, 30), ("anchor", 1, 0.2, 40)]
    arms = arms_of(
        [
            run_of(method, seed=seed, pass_at_1=rate, mastered=mastered, lapsed=4, diversity=1)
            for method, seed, rate, mastered in figures
        ]
    )
    table = accuracy_table(arms, arms[0])
    assert table.rows[1][table.header.index("Gain")] == "+10.0"
    assert table.rows[0][table.header.index("Per mastered")] == "0.200"


def search_of(**methods):
    """Each method's (pass@1, lapses of 100 mastered prompts) at the rates 1, 2 and 3."""
    return arms_of(
        [
            run_of(method, lr, pass_at_1=rate, lapsed=lapsed, mastered=100)
            for method, figures in methods.items()
            for lr, (rate, lapsed) in enumerate(figures, start=1)
        ]
    )


@pytest.mark.parametrize(("task", "rate"), [("long_addition", 1), ("addition", 2), ("two_phase", 3)])
def test_only_anchors_give_up_accuracy_for_the_lapse_limit(task, rate):
    rising = [(0.6, 5), (0.7, 10), (0.8, 20)]
    search = search_of(grpo=[(0.5, 2), (0.6, 20), (0.55, 60)], retain=rising, anchor=rising)
    assert default_rates(task, search) == {"grpo": 2, "grpo_no_skip": 2, "retain": 3, "anchor": rate}
    assert grids_to_extend(task, search) == (["retain"] if rate == 2 else ["retain", "anchor"])


def test_anchors_that_never_meet_the_limit_take_their_calmest_rate():
    search = search_of(grpo=[(0.6, 2)], anchor=[(0.6, 9), (0.7, 8), (0.8, 20)])
    assert default_rates("addition", search)["anchor"] == 2


def test_a_file_of_version_2_opens_whole():
    sample = SAMPLES / "v2" / RELEASED.name
    stored = json.loads(sample.read_text())
    assert (stored["version"], read_results(sample).runs) == (2, stored["runs"])
