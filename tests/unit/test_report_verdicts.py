"""The one sentence that a report opens with, its one count, and the advice that follows."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.report.falls import as_visits, training_set
from retain_grpo.report.estimate import Estimates
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.stretches import in_stretches
from support.reports import alike, data_in, data_row, drawn, flags_of, write_dumps, write_history
from support.scripted import write_rows

LOWER_RATE = "actor_rollout_ref.actor.optim.lr=HALF_OF_YOURS"
PROTECT = "algorithm.protect_files=FILE"
SKIP = "algorithm.skip_zero_advantage=auto"


def steady(prompts, visits):
    return {f"steady {number}": [rate] * visits for number, rate in enumerate(np.linspace(0, 1, prompts))}


def test_a_run_that_only_learnt_says_so_and_is_not_told_to_drop_its_hard_prompts(report, tmp_path):
    right = alike("hard", 300, [0, 0, 0]) | alike("learnt", 200, [2, 4, 6]) | alike("easy", 100, [8, 8, 8])
    write_history(tmp_path / "run", right)
    (run,) = report(tmp_path / "run")
    assert run["verdict"] == "Nothing was forgotten: the pass rate rose from 25% to 42%."
    assert flags_of(run) == [SKIP] and not run["alarming"]


def test_one_forgotten_prompt_is_no_alarm_and_brings_no_advice(report, tmp_path):
    write_history(tmp_path / "run", alike("learnt", 500, [2, 4, 4, 6]) | {"lost": [8, 8, 8, 0]})
    (run,) = report(tmp_path / "run")
    assert run["verdict"].startswith("Almost nothing was forgotten: the pass rate rose")
    assert (run["forgotten"], run["estimated_fallen"], run["advice"], run["alarming"]) == (1, 1, [], False)


@pytest.mark.parametrize("n", [4, 8])
def test_prompts_that_were_learnt_late_and_then_lost_have_one_count(report, tmp_path, n):
    rates = alike("lost", 40, [0.05, 0.05, 0.1, 0.97, 0.97, 0]) | steady(400, 6)
    (run,) = report(write_dumps(tmp_path / "run", drawn(rates, n), n=n))
    count = run["estimated_fallen"]
    low, high = run["estimated_fallen_interval"]
    assert count == pytest.approx(40, abs=3 if n == 8 else 12) and run["forgotten"] <= low <= count <= high
    assert run["estimated_since"] == "next to last"
    assert run["finding"]["kind"] in ("prompts_fell", "mean_fell")
    assert any(
        f"About {count} of 440 training prompts were forgotten" in each for each in [run["verdict"], *run["details"]]
    )


def test_the_count_is_never_below_the_prompts_that_can_be_named(report, tmp_path):
    """Their peak is at none of the visits that the estimate starts from."""
    right = alike("lost", 30, [0, 8, 8, 8, 0, 0, 0, 0, 0, 0, 0]) | alike("steady", 300, [4] * 11)
    write_history(tmp_path / "run", right)
    (run,) = report(tmp_path / "run")
    assert run["forgotten"] == run["estimated_fallen"] == run["sources"][0]["estimated_fallen"] == 30
    assert run["estimated_fallen_interval"][0] == 30 <= run["estimated_fallen_interval"][1]


def test_a_slight_fall_is_not_forgetting_however_many_rollouts_show_it(report, tmp_path):
    right = {"slight": [500, 400], "deep": [500, 350]}
    (run,) = report(write_dumps(tmp_path / "run", right, n=500))
    assert ["deep" in each["text"] for each in run["forgotten_prompts"]] == [True]


def test_the_deepest_fall_comes_first_wherever_it_was_seen(report, tmp_path):
    write_dumps(tmp_path / "run" / "rollouts", alike("new", 64, [4, 6]))
    held_out = alike("old", 30, [8, 5]) | alike("odd", 30, [8, 7]) | alike("new held out", 30, [4, 6])
    write_dumps(tmp_path / "run" / "validation", held_out, validation=True)
    texts = [*alike("new", 64, []), *held_out]
    data = write_rows(tmp_path / "data.parquet", [data_row(text, text[:3]) for text in texts])
    (run,) = report(tmp_path / "run", "--data", data)
    assert run["verdict"] == "'old' fell from 100% to 62% in validation."
    assert run["details"][0] == "'odd' fell from 100% to 88% in validation."
    assert (run["finding"]["set"], run["finding"]["source"], flags_of(run)) == ("validation", "old", [PROTECT])


def test_a_mean_that_rose_and_fell_back_is_a_fall_even_with_one_greedy_sample(report, tmp_path):
    right = alike("kept", 30, [1] * 6) | alike("lost", 40, [0, 0, 1, 1, 0, 0]) | alike("hard", 30, [0] * 6)
    (run,) = report(write_dumps(tmp_path / "run", right, validation=True, n=1))
    assert run["verdict"] == "The pass rate fell from a peak of 70% to 30% in validation."


def test_a_drop_that_may_be_noise_is_not_called_nothing(report, tmp_path):
    write_dumps(tmp_path / "run" / "rollouts", alike("learnt", 500, [2, 6]))
    held_out = alike("lost", 6, [1, 0]) | alike("won", 2, [0, 1]) | alike("kept", 32, [1, 1])
    write_dumps(tmp_path / "run" / "validation", held_out, validation=True, n=1)
    (run,) = report(tmp_path / "run")
    assert run["verdict"] == "The pass rate went from 95% to 85% in validation, which may be a fall or noise."
    assert "val_kwargs.n=8" in flags_of(run)[0] and not run["alarming"]


def test_the_highest_of_many_steady_visits_is_no_peak(report, tmp_path):
    folders = [tmp_path / f"run_{seed}" for seed in range(10)]
    for seed, folder in enumerate(folders):
        write_dumps(folder, drawn(alike("a", 30, [0.5] * 20), n=1, seed=seed), validation=True, n=1)
    runs = report(*folders)
    assert any(max(run["curves"]["pass_rate"]) > run["last_pass_rate"] + 0.2 for run in runs)
    assert not any(run["alarming"] for run in runs)


@pytest.mark.parametrize(("trained", "flags"), [([4, 4, 4, 4], LOWER_RATE), ([4, 4, None, None], PROTECT)])
def test_a_source_that_fell_is_to_be_protected_only_if_the_run_has_left_it(report, tmp_path, trained, flags):
    right = alike("old", 20, trained) | alike("new", 20, [None, None, 4, 4])
    held_out = alike("old held out", 20, [8, 8, 8, 2])
    write_dumps(tmp_path / "run" / "rollouts", right)
    write_dumps(tmp_path / "run" / "validation", held_out, validation=True)
    data = write_rows(tmp_path / "data.parquet", [data_row(text, text[:3]) for text in right | held_out])
    assert flags_of(report(tmp_path / "run", "--data", data)[0]) == [flags]


def test_an_earlier_stage_that_nothing_sampled_again_does_not_pass_for_kept(report, tmp_path):
    right = alike("first", 200, [2, 6, None, None]) | alike("second", 200, [None, None, 2, 6])
    write_history(tmp_path / "run", right, {text: data_row(text, text[:5]) for text in right})
    (run,) = report(tmp_path / "run")
    assert run["verdict"] == "Nothing shows whether what was trained before step 3 was kept."


def test_prompts_with_one_visit_do_not_dilute_the_change(report, tmp_path):
    write_history(tmp_path / "run", alike("twice", 20, [8, 4]) | alike("once", 200, [2, None]))
    assert report(tmp_path / "run")[0]["verdict"] == "'sums' fell from 100% to 50% in training."


def test_an_early_dip_among_many_prompts_is_found_and_a_sudden_rise_is_no_recovery():
    rng = np.random.default_rng(0)
    rates = np.repeat(rng.random((5000, 1)), 4, axis=1)
    rates[:20] = [0.97, 0, 0.97, 0.97]
    rates[20:2500, 2:] = 1
    table = Findings.of(training_set(as_visits(rng.binomial(8, rates), 8), len(rates))).table
    assert table.recovered[:20].sum() >= 18 and table.recovered[20:].sum() <= 2 and not table.forgotten.any()


def test_sixteen_visits_of_two_tell_what_four_of_eight_do():
    rng = np.random.default_rng(0)
    rates = np.repeat(rng.random((1000, 1)), 16, axis=1)
    rates[:50] = [0.95] * 12 + [0] * 4
    rates[50:150] = [0.9] * 8 + [0.5] * 8
    pairs = rng.binomial(2, rates)
    in_pairs = Findings.of(training_set(as_visits(pairs, 2), 1000))
    in_groups = Findings.of(training_set(as_visits(pairs.reshape(1000, 4, 4).sum(axis=2), 8), 1000))
    told = ["forgotten", "recovered", "p_value", "first_pass_rate", "last_pass_rate", "before", "after"]
    assert in_pairs.table[told].equals(in_groups.table[told]) and in_pairs.table.forgotten[:50].mean() > 0.8
    assert (in_pairs.table.low_start == 4 * in_groups.table.low_start).all()
    assert Estimates(in_pairs).of_set == Estimates(in_groups).of_set


@pytest.mark.parametrize("seed", range(5))
def test_stretches_hold_every_rollout_in_order_and_two_visits_stay_two(seed):
    rng = np.random.default_rng(seed)
    visits = as_visits(np.zeros((50, 30), dtype=int), 0)
    visits["count"] = rng.choice([1, 2, 2, 2, 16], len(visits))
    visits["successes"] = rng.binomial(visits["count"], 0.5)
    prompts = training_set(visits[rng.random(len(visits)) < visits.prompt / 50], 50)
    joined = in_stretches(prompts)
    assert (joined.length.clip(max=2) == prompts.length.clip(max=2)).all()
    assert len(joined.visits) < len(prompts.visits) == joined.visits.visits.sum()
    ends = joined.visits.visits.cumsum() - 1
    for column in ("count", "successes"):
        assert joined.visits[column].cumsum().tolist() == prompts.visits[column].cumsum()[ends].tolist()


def test_the_middle_of_five_pairs_joins_neither_end():
    joined = in_stretches(training_set(as_visits(np.array([[2, 2, 1, 0, 0]]), 2), 1))
    assert joined.visits[["count", "successes"]].to_numpy().tolist() == [[4, 4], [2, 1], [4, 0]]


def test_the_ties_of_dumps_in_pairs_are_no_waste(report, tmp_path):
    (run,) = report(write_dumps(tmp_path / "run", drawn(steady(100, 8), n=2), n=2))
    assert (run["waste"], run["no_signal_share"]) == (None, None) and SKIP not in flags_of(run)
    assert run["estimated_fallen"] is not None


def test_protected_prompts_change_no_advice_on_waste(report, tmp_path):
    trained = alike("easy", 20, [None, 8, 8]) | alike("mixed", 10, [None, 4, 4])
    protected = alike("old", 100, [8, None, None])
    write_history(tmp_path / "plain", {text: right[1:] for text, right in trained.items()})
    write_history(tmp_path / "protecting", trained | protected, protected=list(protected), first_step=0)
    plain, protecting = report(tmp_path / "plain", tmp_path / "protecting")
    assert plain["advice"][-1] == protecting["advice"][-1] and "67%" in plain["advice"][-1]["text"]
    assert protecting["visited_once"] == 0


def test_a_few_forgotten_prompts_do_not_hide_that_protection_held(report, tmp_path):
    right = alike("old", 20, [8, None, None, None]) | alike("new", 20, [4, 4, 4, 4])
    held_out = alike("old held out", 60, [8, 8, 8]) | alike("new lost", 3, [8, 8, 0])
    rows = {text: data_row(text, text[:3]) for text in right | held_out}
    write_history(tmp_path / "run", right, rows, list(right)[:20], first_step=0)
    write_dumps(tmp_path / "run" / "validation", held_out, validation=True)
    (run,) = report(tmp_path / "run", "--data", write_rows(tmp_path / "data.parquet", rows.values()))
    said = "About 3 of 63 validation prompts were forgotten, but the pass rate of the protected 'old' stayed at 100%."
    assert run["verdict"] == said


def test_no_more_than_three_pieces_of_advice_are_given(report, tmp_path):
    right = alike("kep", 20, [8, None, None]) | alike("doubt", 20, [8, None, None]) | alike("new", 20, [8, 8, 0])
    held_out = alike("old held out", 20, [8, 4]) | alike("kep held out", 20, [8, 2])
    rows = {text: data_row(text, text[:3]) for text in right | held_out}
    write_history(tmp_path / "run", right, rows, list(right)[:40], first_step=0)
    write_dumps(tmp_path / "run" / "validation", held_out, validation=True)
    (run,) = report(tmp_path / "run", "--data", write_rows(tmp_path / "data.parquet", rows.values()))
    assert flags_of(run) == [LOWER_RATE, "data.train_files=[YOURS,PROTECTED]", PROTECT]
    assert "'kep' fell from 100% to 25% in validation, though it was protected." in run["details"]


def test_the_command_prints_the_verdict_first_and_then_the_advice(cli, tmp_path):
    write_dumps(tmp_path / "run", alike("a", 30, [8, 2]))
    (tmp_path / "run" / "3.jsonl").write_text("damaged")
    lines = cli("report", tmp_path / "run", "--output", tmp_path / "report.html")[2].splitlines()
    assert lines[0] == "run: The pass rate fell from 100% to 25% in training."
    assert lines[2].strip() == LOWER_RATE and "3.jsonl" in lines[-1]


def test_an_export_writes_no_page_and_no_row_that_was_chosen_in_validation(report, cli, tmp_path, monkeypatch):
    """The run validates on its training prompts, so a prompt has one key in both sets."""
    right = {"a": [8], "b": [8]}
    data = write_rows(tmp_path / "train.parquet", map(data_row, right))
    write_dumps(tmp_path / "run" / "rollouts", right)
    write_dumps(tmp_path / "run" / "validation", right, validation=True)
    report(tmp_path / "run", "--data", data)
    page = (tmp_path / "report.html").read_bytes()
    one, other = sorted({row["key"] for row in data_in(tmp_path / "report.html")[0]["rows"]})
    (tmp_path / "prompts.csv").write_text(f"sampled_in,key\ntraining,{one}\nvalidation,{other}\n")
    monkeypatch.chdir(tmp_path)
    choice = ["--selection", "prompts.csv", "--export", "chosen.parquet"]
    status, printed, said = cli("report", "run", "--data", data, *choice, "--json")
    assert status == 0 and "Left out 1 selected prompts that are held out" in said
    assert pq.read_table("chosen.parquet").num_rows == 1 and json.loads(printed)["runs"][0]["prompts"] == 2
    assert (tmp_path / "report.html").read_bytes() == page
    (tmp_path / "report.html").unlink()
    assert cli("report", "run", "--data", data, *choice)[0] == 0 and not list(tmp_path.glob("*.html"))
