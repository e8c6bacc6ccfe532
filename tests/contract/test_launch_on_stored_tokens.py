"""What a launch makes of its bound, its disk and its checkpoints, and what a step does with tokens on disk."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from retain_grpo import RetainError
from retain_grpo.data.keys import identify
from retain_grpo.store import checkpoint, run_folder
from retain_grpo.training.config.resumed import settings_of
from retain_grpo.training.launch import storage
from retain_grpo.training.step.actor_batch import BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import RowSummary
from support.checkpoints import stored
from support.launches import GRPO, OLD, N, scored
from support.locks import take_over
from support.scripted import row, write_rows

ROWS = [row(f"q{number}", "4", index=number) for number in range(2)]
OLD_KEYS = [identify(each).key for each in OLD]  # the last is never solved
SHORT = "data.max_prompt_length=50 data.max_response_length=100"


@pytest.fixture
def protecting(launch, tmp_path):
    def make(overrides="", old=OLD, **details):
        files = f"algorithm.protect_files={write_rows(tmp_path / 'old.parquet', old)} algorithm.protect_row_share=0.5"
        return launch(ROWS, overrides=f"{GRPO} {SHORT} {files} {overrides}", **details)

    return make


def sampled_by(run):
    return [each["extra_info"]["index"] for each in run.pre_initialised]


def step(run, rewards=(0,) * 2 * N):
    """A step and a save. Returns how many rows each of the actor's scoring passes had."""
    passes = []

    def score(rows):
        passes.append(len(rows))
        return [np.full(len(each.response_mask), -1.0) for each in rows]

    run.observe(ROWS, rewards)
    lengths = np.full(2 * N, 20)
    actor = SimpleNamespace(
        shape=BatchShape(mini_batch=2 * N, update=Cut(ranks=1), scoring=Cut(ranks=1)),
        summary=lambda: RowSummary.of(lengths > 0, lengths + 2, lengths, np.zeros(160), lengths.cumsum() - lengths),
        score=score,
    )
    run.run.plan(run.observed, actor)
    run.run.save(run.step, lambda: None)
    return passes


def test_a_full_store_takes_every_protected_prompt_and_says_what_it_turns_away(protecting, caplog):
    run = protecting("algorithm.kept_responses_max_mb=0.0005").begin()
    counts = []
    for rewards in ([1] * 2 * N, [0] * 2 * N):
        step(run, rewards)
        counts.append(run.run.reporter.metrics()["retain/unkept_responses"])
    assert (list(run.run.memory.kept), counts) == (OLD_KEYS[:2], [2, 0])
    assert "2 successes were not kept" in caplog.text and "kept_responses_max_mb=0.0005" in caplog.text


@pytest.mark.parametrize(("free", "warns"), [(10_400, True), (10_600, False)])
def test_a_small_disk_is_named_at_the_launch(protecting, monkeypatch, caplog, free, warns):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    protecting()  # five prompts of 1,400 bytes, and half as much again
    assert ("Kept responses may need" in caplog.text) == warns


def test_a_disk_that_cannot_take_an_earlier_stages_responses_stops_the_launch(protecting, tmp_path, monkeypatch):
    protecting().begin().train(1)
    stat = type(tmp_path).stat

    def on_another_disk(path, **options):
        found = stat(path, **options)
        return SimpleNamespace(st_dev=-1, st_mode=found.st_mode) if path == tmp_path / "run" else found

    monkeypatch.setattr(type(tmp_path), "stat", on_another_disk)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(RetainError, match="free for their copy"):
        protecting(f"algorithm.memory_bank_init_path={tmp_path}/run/global_step_1", name="stage")


def as_release_0_2_wrote_it(folder):
    with np.load(folder / checkpoint.STATE_FILE) as archive:
        arrays = {name: archive[name] for name in archive.files if name not in ("kept_shape", "kept_rescues")}
    header = json.loads(arrays["header"].tobytes()) | {"version": 3}
    del header["settings"], header["step"]
    np.savez(folder / checkpoint.STATE_FILE, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), "u1")})


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "this one"])
def test_a_protected_prompt_that_an_earlier_release_evicted_is_sampled_again_once(
    protecting, tmp_path, monkeypatch, release
):
    bound = "algorithm.kept_responses_max_mb=0.0005"
    first = protecting(bound).begin()
    first.run.memory.kept.remove(OLD_KEYS[0])
    with monkeypatch.context() as patch:
        if release == "0.3.0":
            removed = {"rehearsal_weight": 0.0, "review_failures": 0, "protect_review_share": 0.0}
            patch.setattr("retain_grpo.training.run.settings_of", lambda config: settings_of(config) | removed)
        first.train(1)
    if release == "0.2.0":
        as_release_0_2_wrote_it(tmp_path / "run" / "global_step_1")
    second = protecting(bound, resume=1).begin(1)
    assert sampled_by(second) == ([] if release == "this one" else [0])
    second.train(1)
    assert sampled_by(protecting(bound, resume=2).begin(2)) == []


def test_a_protected_prompt_whose_tokens_have_left_the_journal_is_sampled_again(protecting, tmp_path):
    protecting().begin()
    (tokens,) = tmp_path.glob("run/pre_init_*.kept")
    shutil.rmtree(tokens)
    second = protecting().begin()
    assert (sampled_by(second), set(second.run.memory.kept)) == ([0, 1], set(OLD_KEYS[:2]))


def test_a_step_that_draws_a_damaged_response_goes_on_and_the_next_launch_samples_it(protecting, tmp_path, caplog):
    run = protecting(old=OLD[:1]).begin()
    step(run)
    (path,) = tmp_path.glob("run/global_step_1/kept_tokens/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    resumed = protecting(old=OLD[:1], resume=1).begin(1)
    assert step(resumed) == [] and "1 kept responses are dropped" in caplog.text
    assert sampled_by(protecting(old=OLD[:1], resume=2).begin(2)) == [0]


def test_pre_init_and_its_first_scores_hold_only_a_part_of_the_tokens(protecting, monkeypatch):
    monkeypatch.setattr(run_folder, "HELD_BYTES", 1)
    monkeypatch.setattr(storage, "_TOKENS_SCORED_AT_ONCE", 11)  # three responses of four tokens reach it
    old = [row(f"old{number}", "4", "old", index=number) for number in range(7)]
    for attempt in (protecting(old=old).begin(), run := protecting(old=old).begin()):  # the second replays the journal
        assert (len(attempt.run.memory.kept), attempt.run.memory.kept.held_bytes) == (7, 0)
    assert step(run)[:2] == [3, 3] and run.pre_initialised == []
    kept = run.run.memory.kept
    assert [kept[key].log_probs.tolist() for key in kept] == [[-1, -1]] * 7


def test_a_finished_run_leaves_only_the_tokens_of_its_checkpoints(protecting, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "HELD_BYTES", 1)
    run = protecting().begin()
    assert list(tmp_path.glob("run/kept_responses/*"))
    run.run.finish(0)
    assert not list(tmp_path.glob("run/kept_responses/*"))


def test_a_run_whose_newest_checkpoint_is_gone_does_not_start_again_in_silence(protecting, tmp_path, caplog):
    protecting().begin().train(2)
    folder = tmp_path / "run"
    (folder / checkpoint.MARKER_FILE).write_text("2")
    best = (folder / "global_step_2").rename(folder / "global_step_2_best")
    with pytest.raises(RetainError, match=r"global_step_2, which is gone.*global_step_2_best, give it its old name"):
        protecting()
    with pytest.raises(RetainError, match=r"verl cannot resume from .*global_step_2_best"):
        protecting(f"trainer.resume_mode=resume_path trainer.resume_from_path={best}")
    assert len(protecting(f"algorithm.memory_bank_init_path={best}", name="stage").run.memory.kept) == 4
    shutil.rmtree(best)
    with pytest.raises(RetainError, match="To go on from global_step_1, write 1 into that file"):
        protecting()
    shutil.rmtree(folder / "global_step_1")
    protecting()
    assert "The run starts again from step 0" in caplog.text


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("moment", ["tokens", "history", "save", "verl's save", "end"])
def test_a_run_that_has_lost_its_lease_stops_and_changes_no_file(protecting, tmp_path, monkeypatch, moment):
    folder = tmp_path / "run"
    run = protecting("trainer.max_actor_ckpt_to_keep=1").begin()
    step(run)
    saved = stored(folder / "global_step_1")
    run.observe(ROWS, [1] * 2 * N)
    before = {}

    def lose_the_lease():
        take_over(folder / ".retain.lease")
        before.update(files_in(folder))

    with pytest.raises(RetainError, match=f"lost its lock on {folder}"):
        if moment == "verl's save":  # after which the state of step 1 would be rotated out, as it has no weights
            (folder / "global_step_2" / "actor").mkdir(parents=True)
            run.run.save(2, lose_the_lease)
        lose_the_lease()
        if moment == "tokens":
            monkeypatch.setattr(run_folder, "HELD_BYTES", 0)
        if moment in ("tokens", "history"):
            run.observe(ROWS, [1] * 2 * N)
        elif moment == "save":
            run.run.save(2, lambda: pytest.fail("verl was asked to save"))
        else:
            run.run.finish(2)
    assert files_in(folder) == before and stored(folder / "global_step_1") == saved


@pytest.mark.parametrize("sampling", [False, True], ids=["while the model loads", "during pre-init"])
def test_a_launch_that_has_lost_its_lease_writes_nothing_more(protecting, tmp_path, sampling):
    run = protecting()
    before = {}

    def lose_the_lease():
        take_over(tmp_path / "run" / ".retain.lease")
        before.update(files_in(tmp_path / "run"))

    def generate(chunks, samples):
        for rows in chunks:
            lose_the_lease()
            yield scored(rows, samples)

    if not sampling:
        lose_the_lease()
    with pytest.raises(RetainError, match="lost its lock"):
        run.run.begin(0, generate)
    assert files_in(tmp_path / "run") == before
