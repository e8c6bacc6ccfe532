"""The report of a run with a memory, and what the page holds."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from retain_grpo import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.report import listing, page
from retain_grpo.store import checkpoint
from support.paths import SAMPLES
from support.reports import RIGHT, SCRIPT, data_in, data_row, rendered, write_dump, write_dumps, write_history
from support.scripted import write_rows

V1 = SAMPLES / "v1"


def test_figures(report, tmp_path):
    right = {"falls": [8, 8, 0, 0], "noisy": [8, 7, 6, 7], "rests": [8, None, None, 8], "never": [0, 0, 0, 0]}
    write_history(tmp_path / "run", right, intervals={"rests": 3}, first_step=0)
    (run,) = report(tmp_path / "run")
    curves = run["curves"]
    assert curves["batch_pass_rate"] == [24 / 32, 15 / 24, 6 / 24, 15 / 32]
    assert curves["pass_rate"] == [24 / 32, 23 / 32, 14 / 32, 15 / 32]
    assert curves["mastered_share"][:2] == [0.75, 0.75]
    assert curves["bank_mean"][1] == pytest.approx((1 + 0.97265625 + 1 + 0) / 4, abs=1e-5)
    assert (run["rollouts_saved"], curves["rollouts_saved"]) == (16, [0, 0, 0, 16])
    assert (run["forgotten"], run["no_signal_share"]) == (1, 7 / 10)
    heat_map = data_in(tmp_path / "report.html")[0]["heat_map"]
    assert heat_map == [[0, 0, 0, 0], [1, 1, 0, 0], [1, 0.88, 0.75, 0.88], [1, 1, None, None]]


def test_protected_prompts_stand_apart_from_training(report, tmp_path):
    right = {"trained": [2, 4, 6], "kept": [8, None, 8], "unsolved": [0, None, None], "too long": [8, None, None]}
    protected = list(right)[1:]
    rows = {text: data_row(text, "stage 1") for text in protected}
    slips = {1: {"kept": 0.5}, 2: {"kept": 0.25}}
    keys = write_history(tmp_path / "run", right, rows, protected, slips, first_step=0)
    (run,) = report(tmp_path / "run")
    assert run["curves"]["pass_rate"] == run["curves"]["batch_pass_rate"] == [0.25, 0.5, 0.75]
    assert (run["curves"]["bank_mean"][0], run["last_pass_rate"], run["no_signal_share"]) == (0.25, 0.75, 0)
    assert run["curves"]["sources"][0] == {
        "source": "stage 1",
        "protected": True,
        "pass_rate": [0.66667, None, 0.66667],
        "slip": [None, 0.5, 0.25],
    }
    (source,) = run["protected"]
    assert [source[name] for name in ("source", "prompts", "never_solved", "slip")] == ["stage 1", 3, 1, 0.25]

    # Only the checkpoint knows that a prompt's successes all hit the length limit.
    kept = KeptResponses()
    kept.keep(keys["kept"], KeptResponse.of([1], [2]))
    checkpoint.save(tmp_path / "run" / "global_step_2", PromptMemoryBank(8), checkpoint.State(), kept)
    (run,) = report(tmp_path / "run")
    assert [each["key"] for each in run["protected_never_solved"]] == [keys["unsolved"], keys["too long"]]
    unanchored = [row["text"] for row in data_in(tmp_path / "report.html")[0]["rows"] if "unanchored" in row["tags"]]
    assert sorted(unanchored) == ["Be brief.\ntoo long", "Be brief.\nunsolved"]


@pytest.mark.parametrize(
    ("visits", "starts"),
    [
        ({"a": "xxx...", "A": "...xxx"}, [4]),  # another source
        ({"a": "xxxx..", "b": "....xx"}, [5]),  # other prompts of one source
        ({"a": "x...", "b": ".x..", "A": "..x.", "B": "...x"}, [3]),  # one epoch of each
        ({"a": "x.x.x.", "b": ".x.x.x", "A": "x.x.x.", "B": ".x.x.x"}, []),
    ],
)
def test_stages(report, tmp_path, visits, starts):
    right = {text: [8 if mark == "x" else None for mark in marks] for text, marks in visits.items()}
    write_history(tmp_path / "run", right, {text: data_row(text, str(text.isupper())) for text in right})
    (run,) = report(tmp_path / "run")
    assert (run["stage_starts"], run["unseen_in_last_stage"]) == (starts, len(visits) // 2 * len(starts))


def test_dumps_and_data_complete_a_history(report, tmp_path):
    long = "word " * 100 + "end"
    right = {long: [8, 8, 0], "steady": [8, 8, 8]}
    write_history(tmp_path / "run", right)
    assert "last 400 characters of 1 prompts" in report(tmp_path / "run")[0]["notes"][0]
    data = write_rows(tmp_path / "train.parquet", map(data_row, right))
    exported = tmp_path / "forgotten.parquet"
    report(tmp_path / "run", "--data", data, "--export_forgotten", exported)
    (drawn,) = data_in(tmp_path / "report.html")
    assert drawn["rows"][0]["text"] == f"Be brief.\n{long}"
    assert pq.read_table(exported).to_pylist() == [data_row(long)]

    write_dumps(tmp_path / "run" / "rollouts", right)
    (run,) = report(tmp_path / "run")
    row = data_in(tmp_path / "report.html")[0]["rows"][0]
    assert (run["rollouts"], run["notes"], row["text"]) == (48, [], rendered(long))
    assert [response["text"] for response in row["responses"].values()] == ["<b>right at 2", "-wrong at 3"]


def test_evaluations_become_curves(report, tmp_path):
    write_history(tmp_path / "run", RIGHT)
    (tmp_path / "run" / "eval").mkdir()
    evaluation = json.loads((V1 / "evaluation.json").read_text())
    for step, right in ((20, 30), (100, 2)):
        evaluation["datasets"]["sums"]["per_problem"][0] |= {"n": 32, "c": right}
        (tmp_path / "run" / "eval" / f"step_{step}.json").write_text(json.dumps(evaluation))
    (tmp_path / "run" / "eval" / "step_200.json").write_text(json.dumps(evaluation)[:300])
    (run,) = report(tmp_path / "run")
    (series,) = run["held_out"]
    assert (series["curves"]["steps"], series["curves"]["batch_pass_rate"]) == ([20, 100], [30 / 32, 2 / 32])
    assert (series["forgotten"], run["forgotten"]) == (1, 2)
    assert "step_200.json is cut short" in run["notes"][0]
    assert "pass@4: 100.0%" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_damaged_list_of_prompts_costs_only_their_text(report, tmp_path):
    shutil.copytree(V1 / "prompt_history", tmp_path / "run" / "prompt_history")
    (tmp_path / "run" / "prompt_history" / "_prompts.parquet").write_bytes(b"")
    (run,) = report(tmp_path / "run")
    assert run["prompts"] == 3 and "_prompts.parquet" in run["notes"][0]


def test_a_full_page_keeps_the_forgotten_and_says_what_it_left_out(tmp_path, monkeypatch):
    limit = len(page.library_script().encode()) + 200_000
    monkeypatch.setattr(page, "MAX_BYTES", limit)
    monkeypatch.setattr(listing, "MAX_PROMPT_CHARACTERS", 1000)
    right = {f"{prompt} {'<' * 2000}": [8, 8, 8] for prompt in range(100)} | {SCRIPT: [8, 8, 0]}
    page.write_report([write_dumps(tmp_path / "run", right)], tmp_path / "report.html")
    rows = data_in(tmp_path / "report.html")[0]["rows"]
    assert (tmp_path / "report.html").stat().st_size <= limit
    assert rows[0]["text"] == rendered(SCRIPT) and "characters left out" in rows[1]["text"]
    assert f"hold {len(rows)} of 101 prompts: all that can be named" in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )


def test_doubtful_dumps_do_not_stop_the_report_of_a_history(report, tmp_path):
    write_history(tmp_path / "run", RIGHT)
    for name in ("rollouts_a", "rollouts_b"):
        write_dumps(tmp_path / "run" / name, {"a": [8]})
    write_dump(tmp_path / "run" / "validation", 0, [])
    (run,) = report(tmp_path / "run")
    assert run["forgotten"] == 2
    assert (
        "rollouts_b look like training dumps" in run["notes"][0] and "validation dumps are left out" in run["notes"][1]
    )


def test_a_damaged_segment_is_named_and_the_rest_is_read(report, tmp_path):
    write_history(tmp_path / "run", RIGHT)
    (segment,) = (tmp_path / "run" / "prompt_history").glob("through_step_000000002_*")
    segment.write_bytes(segment.read_bytes()[:100])
    (run,) = report(tmp_path / "run")
    assert run["curves"]["steps"] == [1, 3, 4, 5, 6] and segment.name in run["notes"][0]
