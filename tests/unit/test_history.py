"""A damaged or missing file of the history is named, with its steps, and the rest is read."""

import shutil

import pandas as pd
import pytest

from retain_grpo import RetainError
from retain_grpo.data.keys import PromptIdentity
from retain_grpo.store import history
from retain_grpo.store.history_writer import History, PromptList
from support.damage import each_damage
from support.memories import N, memory_of, observe
from support.paths import RELEASED_RUN

PROMPTS = PromptList({"a": PromptIdentity("a", "sums", 0, "2+2?")}, {"a"})


@pytest.fixture
def written(tmp_path):
    """Six steps, saved after every second."""
    memory, written = memory_of(0), History(tmp_path)
    written.begin(PROMPTS, [])
    for step in range(1, 7):
        observation = observe(memory, {"a": step % N})
        written.record(step, observation.groups, N, observation.review_intervals)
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
