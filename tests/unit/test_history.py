"""The history under damage, kills, full disks and relaunches. What is lost is named, and the rest is read."""

import os
import shutil

import pandas as pd
import pyarrow as pa
import pytest

from retain_grpo import RetainError
from retain_grpo.data.keys import PromptIdentity
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.store import history
from retain_grpo.store.history_writer import History, PromptList
from support.damage import each_damage
from support.kills import after_each_kill, at_each_full_disk
from support.memories import N, memory_of, observe
from support.paths import RELEASED_RUN, SAMPLES

PROMPTS = PromptList({"a": PromptIdentity("a", "sums", 0, "2+2?")}, {"a"})


@pytest.fixture
def written(tmp_path):
    """Six steps, saved after every second."""
    memory, written = memory_of(0), History(tmp_path)
    written.begin(PROMPTS, [])
    for step in range(1, 7):
        observation = observe(memory, {"a": step % N})
        written.record(
            step, observation.groups, memory.bank.are_mastered(observation.groups.after), observation.review_intervals
        )
        written.record_slip(step, {"a": step / 10})
        if step % 2 == 0:
            written.flush(step)
    return written


def read(run, pattern=history.SEGMENTS):
    warnings = []
    tables = history.read_segments(run / history.FOLDER, pattern, warnings.append)
    return [row for table in tables for row in table.to_pylist()], warnings


def segment(run, step):
    (path,) = (run / history.FOLDER).glob(f"through_step_{step:09}_*")
    return path


def test_a_damaged_segment_is_never_read(written, tmp_path):
    rows, warnings = read(tmp_path)
    assert ([row["successes"] for row in rows], warnings) == ([1, 2, 3, 0, 1, 2], [])
    for _ in each_damage(segment(tmp_path, 4), 300):
        left, (warning,) = read(tmp_path)
        assert left == rows[:2] + rows[4:]
        assert str(segment(tmp_path, 4)) in warning and "visits of steps 3 to 4" in warning


def test_damaged_prompts_are_never_read(written, tmp_path):
    path = tmp_path / history.FOLDER / history.PROMPTS_FILE
    for _ in each_damage(path, 100):
        with pytest.raises(RetainError, match=str(path)):
            history.read_prompts(path)


def test_a_damaged_list_costs_no_rows(written, tmp_path):
    rows, _ = read(tmp_path)
    for _ in each_damage(tmp_path / history.FOLDER / "_segments.json", 100):
        assert read(tmp_path)[0] == rows


def test_a_missing_last_segment_is_noticed(written, tmp_path):
    path = segment(tmp_path, 6)
    path.unlink()
    assert read(tmp_path)[1] == [f"{path} is missing. The history goes without its visits of steps 5 to 6."]
    slips, warnings = read(tmp_path, history.SLIP_SEGMENTS)
    assert (len(slips), warnings) == (6, [])


def test_a_released_history_is_checked_against_its_latest_checkpoint(tmp_path):
    run = shutil.copytree(RELEASED_RUN / "checkpoints", tmp_path / "run")
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    assert read(run)[1] == []
    segment(run, 2).unlink()
    assert "visits of step 2." in read(run)[1][0]


def test_a_resumed_run_names_the_gaps_and_hides_damage_from_pandas(written, tmp_path, caplog):
    segment(tmp_path, 2).unlink()
    damaged = segment(tmp_path, 4)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    (tmp_path / history.FOLDER / history.PROMPTS_FILE).write_bytes(b"")
    History(tmp_path).begin(PROMPTS, written.segments, tmp_path, continues=True)
    assert "is missing. The history goes without its visits of steps 0 to 2" in caplog.text
    assert f"{damaged} is damaged. The history goes without its visits of steps 3 to 4" in caplog.text
    assert "_prompts.parquet is damaged" in caplog.text
    assert pd.read_parquet(tmp_path / history.FOLDER).step.tolist() == [5, 6]


def test_the_report_names_the_gaps_and_goes_on(written, tmp_path, cli):
    segment(tmp_path, 4).write_bytes(b"PAR1")
    (tmp_path / history.FOLDER / history.PROMPTS_FILE).unlink()
    status, _, error = cli("report", tmp_path, "--output", tmp_path / "report.html")
    assert status == 0 and "visits of steps 3 to 4" in error and "_prompts.parquet is missing" in error


def take_steps(written, steps, right=1):
    """As a run does between checkpoints. `right` tells the launches' rows apart."""
    memory = memory_of(0)
    for step in steps:
        observation = observe(memory, {"a": right})
        written.record(
            step, observation.groups, memory.bank.are_mastered(observation.groups.after), observation.review_intervals
        )
        written.try_flush(step)
        written.record_slip(step, {"a": right / 10})
        written.try_flush(step)
    return written


def launched(run, steps, right=1, segments=(), prompts=PROMPTS):
    written = History(run)
    written.begin(prompts, list(segments), run if segments else None, continues=bool(segments))
    return take_steps(written, steps, right)


def visits_in(folder):
    """(step, successes) of each visit. Any warning fails the test."""
    tables = history.read_segments(folder, warn=pytest.fail)
    return [(row["step"], row["successes"]) for table in tables for row in table.to_pylist()]


@pytest.fixture
def quick_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def test_the_segments_of_one_step_keep_their_order(tmp_path, quick_disk):
    run = shutil.copytree(RELEASED_RUN / "checkpoints", tmp_path / "run")
    released = pd.read_parquet(run / history.FOLDER)
    written = launched(run, [], segments=sorted(path.name for path in history.segments_in(run / history.FOLDER)))
    rights = [0, 1, 2, 3, 4] * 2
    for right in rights:
        take_steps(written, [3], right)
    assert pd.read_parquet(run / history.FOLDER).successes.tolist() == [*released.successes, *rights]


def test_a_kill_at_any_file_operation_of_a_step_costs_at_most_that_step(tmp_path, quick_disk):
    written = launched(tmp_path / "run", [1, 2])
    folder, seen = tmp_path / "run" / history.FOLDER, set()
    for _ in after_each_kill(tmp_path / "run", lambda: take_steps(written, [3])):
        steps = [step for step, _ in visits_in(folder)]
        assert pd.read_parquet(folder).step.tolist() == steps
        assert len(list(history.read_segments(folder, history.SLIP_SEGMENTS, pytest.fail))) >= 2
        seen.add(tuple(steps))
    assert seen == {(1, 2), (1, 2, 3)}


@pytest.mark.parametrize("resumed", [0, 1])
def test_a_kill_at_any_file_operation_of_a_relaunch_loses_neither_history(tmp_path, quick_disk, resumed):
    run, folder = tmp_path / "run", tmp_path / "run" / history.FOLDER
    segments = launched(run, [1, 2, 3]).segments[: 2 * resumed]
    reworded = PromptList({"a": PromptIdentity("a", "sums", 0, "reworded")}, {"a"})
    first = [(1, 1), (2, 1), (3, 1)]
    for _ in after_each_kill(run, lambda: launched(run, [], segments=segments, prompts=reworded)):
        assert first in map(visits_in, [folder, *history.set_aside(folder)])
        launched(run, [resumed + 1], right=2, segments=segments, prompts=reworded)
        (aside,) = history.set_aside(folder)
        assert (visits_in(aside), visits_in(folder)) == (first, [*first[:resumed], (resumed + 1, 2)])
        assert history.read_prompts(aside / history.PROMPTS_FILE)["text"].to_pylist() == ["2+2?"]


def test_a_full_disk_at_any_file_operation_of_a_step_loses_nothing(tmp_path, quick_disk, caplog):
    run = tmp_path / "run"
    written = launched(run, [1])

    def work():
        take_steps(written, [2, 3])
        written.flush(3)

    def afterwards(error):
        warned = caplog.text.count("the history is held in memory")
        assert warned == caplog.text.count("No space") == (error is not None)  # so no checkpoint lacks its history
        take_steps(written, [4])
        assert visits_in(run / history.FOLDER) == [(1, 1), (2, 1), (3, 1), (4, 1)]
        assert [row["step"] for row in read(run, history.SLIP_SEGMENTS)[0]] == [1, 2, 3, 4]

    assert at_each_full_disk(run, work, afterwards) >= 24  # six files, each created, written in halves and synced


def test_a_full_disk_at_any_file_operation_of_a_relaunch_loses_nothing(tmp_path, quick_disk):
    run = tmp_path / "run"
    segments = launched(run, [1, 2]).segments

    def afterwards(_error):
        launched(run, [], segments=segments)
        assert pd.read_parquet(run / history.FOLDER).step.tolist() == [1, 2]

    assert at_each_full_disk(run, lambda: launched(run, []), afterwards) > 10


def test_a_relaunch_says_where_the_history_went_and_the_report_finds_it(tmp_path, caplog, report):
    launched(tmp_path, [0, 1, 2, 3], right=4)
    relaunch = launched(tmp_path, [0], right=1)
    (aside,) = history.set_aside(tmp_path / history.FOLDER)
    assert "got to step 3, and this one takes over none of its history" in caplog.text
    assert f"retain-grpo report {aside}" in caplog.text
    (waiting,) = report(tmp_path)
    assert waiting["files"]["history"] == str(aside) and "has recorded no step" in waiting["notes"][0]

    take_steps(relaunch, [1, 2, 3, 4], right=1)
    current, earlier = report(tmp_path, aside)
    assert (current["last_pass_rate"], earlier["last_pass_rate"], earlier["notes"]) == (0.25, 1, [])
    assert current["notes"] == [f"A relaunch set aside another history, to step 3. To see it, give {aside} as RUN_DIR."]


def test_steps_that_a_resumed_run_has_taken_again_are_not_mentioned(tmp_path):
    checkpoint = launched(tmp_path, [1, 2, 3]).segments[:2]
    resumed = launched(tmp_path, [2], segments=checkpoint)
    assert "another history, to step 3" in RunFiles.find(tmp_path).doubts[0]
    take_steps(resumed, [3])
    assert RunFiles.find(tmp_path).doubts == []


def test_what_release_0_2_set_aside_is_found_and_comes_back(tmp_path, report):
    folder = shutil.copytree(SAMPLES / "release_0.2.0" / "run", tmp_path / "run") / history.FOLDER
    visits, names = visits_in(folder), history.segment_names(folder, pytest.fail)
    (folder / "_superseded").mkdir()
    for name in names:
        (folder / name).rename(folder / "_superseded" / name)
    (folder / "_segments.json").write_text('{"format": "retain-grpo-history", "version": 2, "segments": []}')
    (figures,) = report(folder.parent)
    assert figures["prompts"] == 7 and "steps may repeat" in " ".join(figures["notes"])
    launched(folder.parent, [], segments=names)
    assert visits_in(folder) == visits and len(pd.read_parquet(folder)) == 7


def test_a_checkpoint_that_came_without_its_history_gets_two_warnings(tmp_path, quick_disk, caplog):
    segments = launched(tmp_path / "there", range(1, 21)).segments
    launched(tmp_path / "here", [21], segments=segments)
    assert caplog.text.count("is missing, as are the next 19.") == caplog.text.count("The bank is not affected") == 2
    rows, (warning,) = read(tmp_path / "here")
    assert len(rows) == 1 and warning.endswith("without its visits of steps 0 to 20.")


def test_a_history_too_large_for_memory_is_not_called_damaged(written, tmp_path, cli, monkeypatch):
    def out_of_memory(*_, **__):
        raise pa.ArrowMemoryError("malloc of size 8589934592 failed")

    monkeypatch.setattr("pyarrow.parquet.ParquetFile.read", out_of_memory)
    status, _, error = cli("report", tmp_path, "--output", tmp_path / "report.html")
    assert status == 2 and f"{tmp_path / history.FOLDER} is too large for the memory" in error
    with pytest.raises(MemoryError):
        launched(tmp_path, [], segments=written.segments)
    assert len(history.segments_in(tmp_path / history.FOLDER)) == 6
