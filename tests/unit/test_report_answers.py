"""What the report says beyond the prompts that it can name: the estimate, waste, protection, advice and exports."""

import json

import pyarrow.parquet as pq
import pytest

import retain_grpo
from retain_grpo.report import listing, page
from retain_grpo.report.advice import _on_protection
from support.paths import SAMPLES
from support.reports import (
    RIGHT,
    ROWS,
    alike,
    data_in,
    data_row,
    drawn,
    flags_of,
    rendered,
    rollout,
    write_dump,
    write_dumps,
    write_history,
)
from support.scripted import write_rows


def test_partial_falls_that_no_prompt_shows_are_estimated_by_source(report, tmp_path):
    """Some prompts have two visits and some three."""
    rates = alike("old", 200, [0.9, 0.9, 0.45]) | alike("old too", 100, [0.9, None, 0.45])
    rates |= alike("new", 300, [0.3, 0.6, 0.8]) | alike("new once", 50, [0.5, None, None])
    rows = {text: data_row(text, text[:3]) for text in rates}
    write_history(tmp_path / "run", drawn(rates), rows)
    (run,) = report(tmp_path / "run")
    assert run["forgotten"] < 30 and run["estimated_among"] == 600
    low, high = run["estimated_fallen_interval"]
    assert low <= 300 <= high and run["estimated_fallen"] == pytest.approx(300, rel=0.15)
    assert (run["points_lost"], run["points_gained"]) == pytest.approx((45 / 2, 50 / 2), abs=2.5)
    by_source = {source["source"]: source["estimated_fallen"] for source in run["sources"]}
    assert by_source == pytest.approx({"old": 300, "new": 0}, abs=30)
    assert run["verdict"].startswith("'old' fell from ")
    count = f"{run['estimated_fallen']} of 600 training prompts were forgotten (95% interval: {low} to {high})"
    assert any(count in sentence for sentence in run["details"])


def test_what_was_learnt_and_lost_again_is_counted_from_the_middle(report, tmp_path):
    write_history(tmp_path / "run", drawn(alike("a", 200, [0.3, 0.85, 0.85, 0.35])))
    (run,) = report(tmp_path / "run")
    assert run["estimated_fallen"] > 170 and run["estimated_since"] == "middle"


def test_a_steady_run_needs_nothing(report, tmp_path):
    write_history(tmp_path / "run", drawn(alike("a", 2000, [0.5] * 3)))
    (run,) = report(tmp_path / "run")
    assert run["estimated_fallen"] < 20 and run["estimated_fallen_interval"][0] == 0 and not run["alarming"]
    assert run["verdict"].startswith("Nothing was forgotten: the pass rate stayed at 50%") and run["advice"] == []


def test_one_rollout_a_visit_gives_only_an_interval_and_no_all_clear(report, tmp_path):
    (run,) = report(write_dumps(tmp_path / "run", drawn(alike("a", 400, [0.5] * 2), n=1), validation=True, n=1))
    assert (run["estimated_fallen"], run["points_lost"], run["estimated_fallen_interval"][0]) == (None, None, 0)
    assert run["estimated_fallen_interval"][1] > 100 and "val_kwargs.n=8" in flags_of(run)[0]


def test_waste_is_counted_in_the_characters_of_dumps_and_leads_to_advice(report, cli, tmp_path):
    groups = {"easy": ([1] * 4, 15), "hopeless": ([0] * 4, 25), "mixed": ([1, 0, 1, 0], 10)}
    for step in (1, 2):
        rows = [
            rollout(text, step, score, output="é" * size) for text, (scores, size) in groups.items() for score in scores
        ]
        write_dump(tmp_path / "run", step, rows)
    (run,) = report(tmp_path / "run")
    assert run["waste"] == {"unit": "characters", "total": 400, "always_right": 120, "never_right": 200}
    skip = run["advice"][-1]
    assert skip["text"].endswith("80% of the characters.") and "skip_zero_advantage" in skip["flags"]
    assert not any("review" in flags or "--pass_rate" in flags for flags in flags_of(run))
    printed = cli("report", tmp_path / "run", "--output", tmp_path / "report.html")[2]
    assert all(skip[part] in shown for part in skip for shown in (printed, (tmp_path / "report.html").read_text()))


def protected_run(folder, validation=None, slip=0.02):
    """Forty protected prompts of the source `old`, sampled once."""
    right = alike("old", 40, [8, None, None]) | {"trained": [None, 4, 4]}
    rows = {text: data_row(text, text[:3]) for text in right}
    write_history(folder, right, rows, list(right)[:40], {2: {"old 0": slip}}, first_step=0)
    if validation:
        write_dumps(folder / "validation", validation, validation=True)
    return folder


@pytest.mark.parametrize(
    ("validation", "outcome", "said", "flag"),
    [
        (None, "not sampled again", "nothing shows whether they were kept", "data.val_files"),
        (alike("old", 40, [8, 8]), "kept", "from 100% to 100% (+0 ± 0 points). Anchors train on", "data.val_files"),
        (
            alike("old", 30, [8, 2]),
            "fell",
            "fell: 30 of the 40, in validation, went from 100% to 25%",
            "data.train_files",
        ),
        ({"old 1": [8, 8], "old 2": [8, 2], "old 3": [4, 8]}, "unclear", "may or may not", "data.val_files"),
        (alike("told", 40, [8, 8]), "not sampled again", "40 held-out prompts have no known source", "--data"),
    ],
)
def test_whether_protected_prompts_were_kept(report, tmp_path, validation, outcome, said, flag):
    (run,) = report(protected_run(tmp_path / "run", validation))
    (source,) = run["protected"]
    assert source["outcome"] == outcome and said in source["verdict"] and "slip" not in source["verdict"]
    assert flag in flags_of(run)[0]
    assert (run["sources"][0]["first_pass_rate"], run["sources"][0]["last_pass_rate"]) == (1, None)


def test_held_out_prompts_of_the_same_source_speak_for_the_protected(report, tmp_path):
    validation = alike("unseen", 20, [8, 0])
    data = write_rows(tmp_path / "val.parquet", [data_row(text, "old") for text in validation])
    (run,) = report(protected_run(tmp_path / "run", validation), "--data", data)
    assert "fell: 20 other prompts of that source, in validation" in run["protected"][0]["verdict"]


def test_the_protected_prompts_in_validation_do_not_hide_a_fall_of_the_others(report, tmp_path):
    validation = alike("old", 5, [8, 8]) | alike("unseen", 8, [8, 6])
    data = write_rows(tmp_path / "val.parquet", [data_row(text, "old") for text in validation])
    (run,) = report(protected_run(tmp_path / "run", validation), "--data", data)
    assert (
        "fell: 8 other prompts of that source, in validation, went from 100% to 75%" in run["protected"][0]["verdict"]
    )
    assert run["alarming"]


def test_a_few_other_prompts_do_not_hide_a_fall_of_the_protected(report, tmp_path):
    validation = alike("old", 30, [8, 2]) | alike("unseen", 2, [8, 8])
    data = write_rows(tmp_path / "val.parquet", [data_row(text, "old") for text in validation])
    (run,) = report(protected_run(tmp_path / "run", validation), "--data", data)
    assert "fell: 30 of the 40, in validation" in run["protected"][0]["verdict"]


@pytest.mark.parametrize(("later", "advised"), [([8, 8, 8, 8], False), ([8, 8, 8, 2], True)])
def test_only_other_prompts_that_were_kept_need_no_further_check(report, tmp_path, later, advised):
    validation = {f"unseen {number}": [8, right] for number, right in enumerate(later)}
    data = write_rows(tmp_path / "val.parquet", [data_row(text, "old") for text in validation])
    (run,) = report(protected_run(tmp_path / "run", validation), "--data", data)
    assert any("To see whether 'old' was kept" in each["text"] for each in run["advice"]) == advised


def test_transcripts_with_a_low_slip_do_not_pass_for_kept():
    chats = {"source": "chat", "prompts": 9, "transcripts": 9, "slip": 0.01, "outcome": "not sampled again"}
    (advice,) = _on_protection([chats | {"check": None, "unknown_held_out": 0}], [])
    assert "whether 'chat' was kept" in advice.text and "a reward function can score" in advice.text


def test_a_high_slip_is_called_so(report, tmp_path):
    (run,) = report(protected_run(tmp_path / "run", slip=0.3))
    assert "slip is high: 0.30" in run["protected"][0]["verdict"]
    assert run["verdict"] == "Nothing shows whether protection held for 'old'."


def test_a_source_that_training_lacks_is_worth_protecting(report, tmp_path):
    write_dumps(tmp_path / "run" / "rollouts", {"new": [4, 4]})
    write_dumps(tmp_path / "run" / "val", alike("old", 20, [8, 2]), validation=True)
    (run,) = report(tmp_path / "run")
    assert "fell from 100% to 25% in validation" in run["verdict"] and "protect_files" in flags_of(run)[0]


def test_runs_inside_a_runs_folder_are_named_unless_they_are_given(report, tmp_path):
    write_history(tmp_path / "run" / "checkpoints", RIGHT)
    write_dumps(tmp_path / "run" / "validation", RIGHT, validation=True)
    inner = [tmp_path / "run" / "stage_2" / name for name in ("a", "b")]
    write_history(inner[0] / "checkpoints", RIGHT)
    write_dumps(inner[1] / "rollouts", RIGHT)
    (note,) = report(tmp_path / "run")[0]["notes"]
    assert note.endswith(f"RUN_DIR: {inner[0]} {inner[1]}")
    assert report(tmp_path / "run", *inner)[0]["notes"] == []


def test_a_prompt_that_eval_cut_off_is_not_forgotten(report, tmp_path):
    evaluation = json.loads((SAMPLES / "v1" / "evaluation.json").read_text())
    (tmp_path / "run").mkdir()
    for step, right in ((1, 32), (2, 2)):
        cuts = {"cut": 32 - right, "wrong": 0, "mostly wrong": (32 - right) // 10}
        problems = [{"id": name, "problem": name, "n": 32, "c": right, "truncated": cut} for name, cut in cuts.items()]
        evaluation["datasets"]["sums"]["per_problem"] = problems
        (tmp_path / "run" / f"step_{step}.json").write_text(json.dumps(evaluation))
    (run,) = report(tmp_path / "run")
    assert sorted(each["text"] for each in run["forgotten_prompts"]) == ["mostly wrong", "wrong"]
    assert run["cut_off"] == 1 and "1 of 3 eval prompts fell, as responses were cut off" in run["details"][0]
    assert "--max_tokens" in flags_of(run)[0]


def test_overlong_responses_are_no_fall_of_the_set(report, tmp_path):
    for step, right in ((1, 8), (2, 0)):
        scores = [(str(prompt), sample < right) for prompt in range(40) for sample in range(8)]
        write_dump(tmp_path / "run", step, [rollout(text, step, score, overlong=not score) for text, score in scores])
    (run,) = report(tmp_path / "run")
    assert [run[name] for name in ("forgotten", "cut_off", "estimated_fallen", "estimated_cut_off")] == [0, 40, 0, 40]
    assert run["verdict"] == "The pass rate fell from 100% to 0% in training, as responses were cut off."
    assert flags_of(run)[0] == "data.max_response_length=MORE"


def test_dumps_of_one_run_compare_with_the_history_of_another(report, tmp_path):
    write_dumps(tmp_path / "plain", RIGHT)
    keys = write_history(tmp_path / "watched", RIGHT, ROWS)
    report(tmp_path / "plain", tmp_path / "watched")
    for run in data_in(tmp_path / "report.html"):
        assert {row["key"] for row in run["rows"]} == set(keys.values())


def test_responses_fill_the_page_and_the_forgotten_are_cut_before_they_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "library_script", lambda: "")
    monkeypatch.setattr(page, "MAX_BYTES", 300_000)
    for step in (1, 2, 3):
        scores = [(str(prompt), step < 3 or prompt >= 30) for prompt in range(100)]
        rows = [rollout(text, step, score, output="x" * 6000) for text, score in scores for _ in range(8)]
        write_dump(tmp_path / "run", step, rows)
    page.write_report([tmp_path / "run"], tmp_path / "report.html")
    rows = data_in(tmp_path / "report.html")[0]["rows"]
    text = (tmp_path / "report.html").read_text()
    assert 300_000 - 2 * listing.MAX_RESPONSE_CHARACTERS < len(text.encode()) <= 300_000
    assert len(rows) == 100 and all(len(row["responses"]) == 2 for row in rows[:30]) and rows[-1]["responses"] is None
    assert "responses are cut to 2,000 characters" in text and "The page is full" in text


def test_export_by_pass_rate_pools_the_recent_visits(cli, tmp_path):
    right = {
        "easy": [0, 8, 8, 8, 7],
        "solved long ago": [2, 0, 0, 0, 0],
        "forgotten": [8, 8, 8, 8, 0],
        "edge": [0, 1, 2, 1, 0],
        "middling": [8, 4, 8, 4, 8],
    }
    data = write_rows(tmp_path / "train.parquet", map(data_row, [*right, "never drawn", "held out"]))
    write_dumps(tmp_path / "run" / "rollouts", right)
    write_dumps(tmp_path / "run" / "val", {"held out": [4] * 5}, validation=True)
    outputs = ["--export", tmp_path / "next.parquet", "--output", tmp_path / "report.html"]
    status, _, said = cli("report", tmp_path / "run", "--data", data, "--pass_rate", 0.125, 0.9, *outputs)
    assert status == 0 and "Left out 2 prompts of --data that have no pass rate" in said
    assert pq.read_table(tmp_path / "next.parquet").to_pylist() == [data_row("edge"), data_row("middling")]


def test_a_selection_that_a_spreadsheet_saved_exports_no_held_out_prompt(report, cli, tmp_path):
    rows = [data_row("a", "-odd"), data_row("b"), data_row("held out")]
    data = write_rows(tmp_path / "train.parquet", rows)
    write_dumps(tmp_path / "run" / "rollouts", {"a": [8], "b": [8]})
    write_dumps(tmp_path / "run" / "val", {"held out": [8]}, validation=True)
    report(tmp_path / "run", "--data", data)
    keys = {row["text"]: row["key"] for row in data_in(tmp_path / "report.html")[0]["rows"]}
    selection = tmp_path / "prompts.csv"
    selection.write_text(f"run;key\r\nx;'{keys[rendered('a')]}\r\nx;{keys[rendered('held out')]}\r\n", "utf-8-sig")
    outputs = ["--export", tmp_path / "chosen.parquet", "--output", tmp_path / "report.html"]
    status, _, said = cli("report", tmp_path / "run", "--data", data, "--selection", selection, *outputs)
    assert status == 0 and "Left out 1 selected prompts that are held out" in said
    assert pq.read_table(tmp_path / "chosen.parquet").to_pylist() == rows[:1]


@pytest.mark.parametrize("write_run", [write_dumps, write_history])
def test_load_run_joins_prompts_and_visits_to_the_data(tmp_path, write_run):
    right = {"falls": [8, 8, 0], "rests": [4, None, 6]}
    rows = [
        data_row(text) | {"level": len(right[text]) + number, "source": "mine"} for number, text in enumerate(right)
    ]
    write_run(tmp_path / "run", right)
    run = retain_grpo.load_run(str(tmp_path / "run"), data=str(write_rows(tmp_path / "train.parquet", rows)))
    prompts = run.prompts[["set", "level", "source", "source_data", "visits", "last_pass_rate", "forgotten"]]
    assert prompts.to_numpy().tolist() == [
        ["training", 3, "sums", "mine", 3, 0, True],
        ["training", 4, "sums", "mine", 2, 0.75, False],
    ]
    visits = run.visits.merge(run.prompts, on=["set", "key"])[["level", "step", "count", "successes"]]
    assert visits.to_numpy().tolist() == [[3, 1, 8, 8], [3, 2, 8, 8], [3, 3, 8, 0], [4, 1, 8, 4], [4, 3, 8, 6]]
    assert run.notes == [] and len(retain_grpo.load_run(tmp_path / "run").prompts) == 2
