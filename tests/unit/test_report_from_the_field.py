"""The report of runs as people really have them: shaped rewards, pictures, odd folders and private data."""

import bz2
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from retain_grpo import PromptMemoryBank
from retain_grpo.core.groups import update_bank
from retain_grpo.core.rewards import Rewards
from retain_grpo.data.keys import identify
from retain_grpo.store.history_writer import History, PromptList
from support.paths import INPUTS, SAMPLES
from support.reports import RIGHT, data_row, rollout, write_dump, write_dumps, write_history
from support.scripted import write_rows


@pytest.mark.parametrize("write_run", [write_dumps, write_history])
def test_the_page_holds_no_column_that_it_does_not_show(report, tmp_path, write_run):
    private = {"extra_info": {"author": "CONFIDENTIAL"}, "notes": "CONFIDENTIAL"}
    data = write_rows(tmp_path / "train.parquet", [data_row(text) | private for text in RIGHT])
    write_run(tmp_path / "run", RIGHT)
    (run,) = report(tmp_path / "run", "--data", data)
    assert (run["forgotten"], run["notes"]) == (2, [])
    assert "CONFIDENTIAL" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_does_not_say_where_the_runs_lie(report, tmp_path):
    first = write_dumps(tmp_path / "CONFIDENTIAL home" / "grpo", RIGHT)
    with (first / "2.jsonl").open("a") as stream:
        stream.write("cut sho")
    second = tmp_path / "CONFIDENTIAL disk" / "watched"
    write_history(second, RIGHT)
    (second / "prompt_history" / "_prompts.parquet").unlink()
    held_out = [tmp_path / "CONFIDENTIAL dumps" / name for name in "ab"]
    write_dumps(held_out[0], RIGHT, validation=True)
    write_dump(held_out[1], 0, [])

    runs = report(first, second, "--validation_data_dir", *held_out)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "CONFIDENTIAL" not in page and tmp_path.name not in page
    assert " grpo/2.jsonl, line 41" in page and " watched/prompt_history/_prompts.parquet" in page
    assert str(first / "2.jsonl") in runs[0]["notes"][0], "the terminal still gives the whole path"


def test_runs_are_named_by_as_much_of_their_path_as_tells_them_apart(report, tmp_path):
    folders = [write_dumps(tmp_path / name / "rollouts", {"a": [8]}) for name in ("home/lr1", "disk/lr2")]
    assert [run["name"] for run in report(*folders)] == ["lr1/rollouts", "lr2/rollouts"]


def write_scores(folder, scores):
    """`scores` has each prompt's groups of scores, one for each step."""
    for step, groups in enumerate(zip(*scores.values(), strict=True), start=1):
        by_text = zip(scores, groups, strict=True)
        write_dump(folder, step, [rollout(text, step, score) for text, group in by_text for score in group])
    return folder


def test_a_format_penalty_is_not_forgetting(report, tmp_path):
    (run,) = report(INPUTS / "partial_credit_dump")
    assert (run["forgotten"], run["forgotten_prompts"]) == (0, [])
    assert run["verdict"].startswith("No verdict") and "0.1, 0.9, 1" in run["verdict"]
    assert "--success_threshold" in run["verdict"]
    assert "<td>3</td><td>?</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")

    (run,) = report(INPUTS / "partial_credit_dump", "--success_threshold", 0.5)
    assert run["no_verdict"] is None and run["last_pass_rate"] == 20 / 24


@pytest.mark.parametrize("flags", [["--success_threshold", 2], ["--reward_range", 0, 2]])
def test_a_format_reward_does_not_hide_collapses(report, tmp_path, flags):
    folder = write_scores(tmp_path / "run", {f"sum {number}": [[2] * 8, [2] * 8, [1] * 8] for number in range(10)})
    (run,) = report(folder)
    assert run["verdict"].startswith("No verdict") and "(1, 2)" in run["verdict"]
    assert report(folder, *flags)[0]["forgotten"] == 10


@pytest.mark.parametrize(("right", "wrong"), [(1, 0), (1, -1), (1, 0.1), (5, 0), (1.1, 0.1)])
def test_scores_that_show_which_are_right_get_a_verdict(report, tmp_path, right, wrong):
    (run,) = report(write_scores(tmp_path / "run", {"sum": [[right] * 8, [right] * 8, [wrong] * 8]}))
    assert run["verdict"] == "1 of 1 training prompt was forgotten."


def test_a_growing_length_penalty_is_no_broad_fall_and_exports_nothing(report, cli, tmp_path):
    scores = {f"sum {number}": [[1] * 8, [1] * 8, [0.9 - number / 100] * 8] for number in range(20)}
    folder = write_scores(tmp_path / "run", scores)
    (run,) = report(folder)
    assert not run["pass_rate_fell"] and "fell" not in run["verdict"] and "from 0.71 to 1" in run["verdict"]
    data = write_rows(tmp_path / "train.parquet", map(data_row, scores))
    outputs = ["--output", tmp_path / "report.html", "--export_forgotten", tmp_path / "forgotten.parquet"]
    status, _, error = cli("report", folder, "--data", data, *outputs)
    assert status == 2 and "not written: there is no verdict" in error


@pytest.mark.parametrize("own_score", [1.0, 1])
def test_a_penalty_that_verl_records_apart_leaves_no_doubt(report, tmp_path, own_score):
    for step, penalty in enumerate([0, -0.1, -0.2], start=1):
        more = {"acc": own_score, "overlong": penalty < 0, "overlong_reward": penalty}
        write_dump(tmp_path / "run", step, [rollout("sum", step, 1 + penalty, **more)] * 8)
    assert report(tmp_path / "run")[0]["verdict"].endswith("the pass rate stayed at 100%.")


def test_doubtful_validation_scores_leave_the_verdict_on_training(report, tmp_path):
    write_dumps(tmp_path / "run" / "rollouts", RIGHT)
    for step, score in enumerate([1, 1, 0.9], start=1):
        write_dump(tmp_path / "run" / "val", step, [rollout("a", step, score, reward=score, acc=score)] * 8)
    (run,) = report(tmp_path / "run")
    assert run["verdict"].startswith("At least 2 of 5") and "No verdict on validation" in run["details"][0]
    assert run["held_out"][0]["forgotten"] == 0


def test_pictures_that_share_a_text_get_no_verdict(report):
    (run,) = report(INPUTS / "pooled_image_prompts")
    assert run["forgotten"] == 0 and run["verdict"].startswith("No verdict")
    assert "pooled" in run["verdict"] and "+preset=watch" in run["verdict"]


@pytest.mark.parametrize("has_uids", [True, False])
def test_a_few_pooled_prompts_are_named_in_a_note(report, tmp_path, has_uids):
    for step in (1, 2, 3):
        rows = []
        for group, text in enumerate(["dial", "a", "b", "c", "dial"]):
            for sample in range(8):
                uid = {"uid": f"g{group}_{sample}_0"} if has_uids else {}
                rows.append(rollout(text, step, step < 3 or text in "bc", **uid))
        write_dump(tmp_path / "run", step, rows)
    (run,) = report(tmp_path / "run")
    assert (run["forgotten"], run["pooled"]) == (2, 1)
    assert any("+preset=watch" in note for note in run["notes"])


def test_data_shows_pictures_that_share_a_text_and_never_a_step(report, tmp_path):
    rows = [data_row("dial") | {"images": [{"image": name}]} for name in ("a.png", "b.png")]
    folder = write_dumps(tmp_path / "run", {"dial": [8, 8, 0]})
    assert report(folder, "--data", write_rows(tmp_path / "two.parquet", rows))[0]["pooled"] == 1
    assert report(folder, "--data", write_rows(tmp_path / "copies.parquet", rows[:1] * 2))[0]["pooled"] == 0


def test_signal_is_judged_by_the_rewards(report, tmp_path):
    groups = [[1, 1, 1], [-1, -1, -1], [1, 1, 0.8], [-1, -1, -1.3], [1, 1, -1]]
    folder = write_scores(tmp_path / "run", {f"sum {number}": [group] for number, group in enumerate(groups)})
    (run,) = report(folder, "--success_threshold", 0)
    assert run["no_signal_share"] == 2 / 5
    assert (run["curves"]["all_right"], run["curves"]["all_wrong"]) == ([1 / 5], [1 / 5])


def test_a_history_of_shaped_rewards_claims_no_share_without_signal(report, tmp_path):
    prompts = {prompt.key: prompt for prompt in map(identify, map(data_row, "ab"))}
    history = History(tmp_path / "run")
    history.begin(PromptList(prompts, prompts), [])
    groups = update_bank(PromptMemoryBank(2), Rewards.of(np.repeat(list(prompts), 2).tolist(), [0, 0, 0, 0.2]))
    history.record(1, groups, np.zeros(2, dtype=bool), np.zeros(2, dtype=int))
    history.flush(1)
    (run,) = report(tmp_path / "run")
    assert (run["no_signal_share"], run["curves"]["all_wrong"]) == (None, [None])


def test_the_rows_outweigh_the_name_of_an_experiment(report):
    (run,) = report(INPUTS / "val_named_by_experiment" / "val_dumps" / "grpo-rollout8-lr1e-6")
    assert run["set"] == "validation"


@pytest.mark.parametrize(
    ("name", "fields", "kind"),
    [
        ("grpo-val-every-5", {"uid": "g_0_0"}, "training"),
        ("rollout8", {"reward": 1}, "validation"),
        ("rollouts", {"reward": 1, "uid": "g_0_0"}, "validation"),
        # A reward function that returns `reward` puts that field into RayPPOTrainer's training dumps,
        ("rollouts", {"reward": 1}, "training"),
        # and makes verl leave it out of validation's.
        ("val_dumps", {"uid": "g_0_0"}, "validation"),
    ],
)
def test_a_folders_name_counts_only_where_the_rows_leave_a_doubt(report, tmp_path, name, fields, kind):
    write_dump(tmp_path / name, 1, [rollout("a", 1, 1, **fields)])
    assert report(tmp_path / name)[0]["set"] == kind


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".zst", pa.Codec("zstd").compress),
        (".lz4", pa.Codec("lz4").compress),
    ],
)
def test_compressed_dumps_are_read(report, tmp_path, suffix, compress):
    folder = write_dumps(tmp_path / "run", RIGHT)
    (plain,) = report(folder)
    page = (tmp_path / "report.html").read_bytes()
    for step in (1, 6):
        (folder / f"{step}.jsonl{suffix}").write_bytes(compress((folder / f"{step}.jsonl").read_bytes()))
        (folder / f"{step}.jsonl").unlink()
    (folder / f"2.jsonl{suffix}").write_bytes(compress(b""))  # the plain file beside it counts
    assert report(folder) == [plain] and plain["forgotten"] == 2
    assert (tmp_path / "report.html").read_bytes() == page


@pytest.mark.parametrize(
    ("name", "content"),
    [("6.jsonl", b""), ("6.jsonl", b"\n"), ("6.jsonl.xz", b"\xfd7zXZ")],
    ids=["empty", "blank", "another compression"],
)
def test_a_last_dump_that_gives_nothing_is_named(report, tmp_path, name, content):
    folder = write_dumps(tmp_path / "run", RIGHT)
    (folder / "6.jsonl").unlink()
    (folder / name).write_bytes(content)
    (run,) = report(folder)
    assert run["steps"] == 5
    assert any(note.startswith("Dumps left out") and note.endswith(f"{name}.") for note in run["notes"])


def test_a_compressed_dump_that_is_cut_short_is_refused_by_name(cli, tmp_path):
    folder = write_dumps(tmp_path / "run", RIGHT)
    (folder / "7.jsonl.gz").write_bytes(gzip.compress((folder / "6.jsonl").read_bytes())[:-20])
    status, _, error = cli("report", folder, "--output", tmp_path / "report.html")
    assert status == 2 and f"Cannot read {folder / '7.jsonl.gz'}" in error


@pytest.mark.parametrize("pattern", ["rollouts/3.jsonl", "prompt_history/_prompts.parquet", "eval/step_1.json"])
def test_an_output_that_is_an_input_is_refused(cli, tmp_path, pattern):
    write_history(tmp_path, RIGHT)
    write_dumps(tmp_path / "rollouts", RIGHT)
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval" / "step_1.json").write_bytes((SAMPLES / "v1" / "evaluation.json").read_bytes())
    before = (tmp_path / pattern).read_bytes()
    status, _, error = cli("report", tmp_path, "--output", tmp_path / pattern)
    assert status == 2 and "also an input" in error and (tmp_path / pattern).read_bytes() == before


def test_an_export_onto_the_history_is_refused(cli, tmp_path):
    write_history(tmp_path, RIGHT)
    data = write_rows(tmp_path / "train.parquet", map(data_row, RIGHT))
    outputs = ["--output", tmp_path / "report.html", "--export_forgotten", tmp_path / "prompt_history/_prompts.parquet"]
    status, _, error = cli("report", tmp_path, "--data", data, *outputs)
    assert status == 2 and "also an input" in error


def test_a_ground_truth_nested_too_deeply_is_refused(cli, tmp_path):
    (tmp_path / "1.jsonl").write_text('{"input": "a", "score": 1, "gts": ' + "[" * 1000 + "]" * 1000 + "}\n")
    status, _, error = cli("report", tmp_path, "--output", tmp_path / "report.html")
    assert status == 2 and "nested too deeply" in error and "1.jsonl, line 1" in error


def test_prompts_match_though_dumps_drop_their_special_tokens(report, tmp_path):
    folder = INPUTS / "dropped_tokens_match"
    (run,) = report(folder, "--data", folder / "train.jsonl", "--export_forgotten", tmp_path / "forgotten.parquet")
    assert (run["notes"], [(each["source"], each["prompts"]) for each in run["sources"]]) == ([], [("shapes", 3)])
    assert [row["extra_info"] for row in pq.read_table(tmp_path / "forgotten.parquet").to_pylist()] == [{"index": 0}]
