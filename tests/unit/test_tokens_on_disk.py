"""A live run's tokens on disk: what is read and held, damage, full disks, and what people do to checkpoints."""

import errno
import os
import shutil
import tracemalloc

import numpy as np
import pytest

from retain_grpo import PromptMemoryBank, RetainError
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.store import checkpoint, edits, pool, run_folder, run_tokens, segment, state_file
from retain_grpo.store.catalogue import Catalogue, LostTokens
from retain_grpo.util.files import read_json, write_json
from support.checkpoints import FakeRun, contents, stored
from support.damage import flip
from support.disk import used_bytes
from support.kills import after_each_kill, at_each_full_disk, on_a_full_disk
from support.locks import held_elsewhere
from support.paths import SAMPLES

KEY = "s|0|0"


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """So that forty short responses fill several segments, and leave memory at once."""
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 1500)
    monkeypatch.setattr(run_folder, "HELD_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def pool_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("kept_responses/*"))


def flip_in_record(run, key=KEY):
    """Damage the last byte of each copy of a response in the run's pool."""
    record = segment.encode(run.kept[key])
    for path in run.folder.glob("kept_responses/*.tokens"):
        if (start := path.read_bytes().find(record)) >= 0:
            flip(path, start + len(record) - 1)


def responses_in(folder):
    return {each[0]: each[1] for each in stored(folder)[2]}


def test_memory_does_not_grow_with_the_tokens_of_a_run_or_of_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 100_000)
    run = FakeRun(tmp_path, changed=0)
    run.train()
    tracemalloc.start()
    for key in range(200):
        run.kept.keep(key, KeptResponse.of([key], np.full(16_000, key)))
        run.writer.write_out()
    run.save()
    kept = checkpoint.read(run.at(1), verify=True).kept
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept.nbytes > 200 * 64_000 > 8 * peak
    assert kept[123].response_ids.tolist() == [123] * 16_000


def test_a_resume_reads_only_the_responses_that_are_asked_for(tmp_path, monkeypatch):
    first = FakeRun(tmp_path / "run").run(2)
    read, records_in = [], Catalogue.records_in
    monkeypatch.setattr(Catalogue, "records_in", lambda *given: read.extend(given[2]) or records_in(*given))
    for folder in (first.folder, tmp_path / "next_stage"):
        kept = FakeRun(folder, resumed=first.at(2)).kept
        assert (kept.nbytes, kept.held_bytes, read) == (first.kept.nbytes, 0, [])
    assert kept[KEY].step == kept.entry(KEY).step and read == [kept.entry(KEY).digest]


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_run_outlives_the_checkpoint_that_it_started_from(tmp_path, monkeypatch, hard_links):
    def refuse(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    first = FakeRun(tmp_path / "first").run(2)
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    second = FakeRun(tmp_path / "second", changed=0, resumed=first.at(2))
    shutil.rmtree(first.folder)
    assert stored(second.run(1).at(3))[2] == first.saved[2][2]


def test_a_run_that_never_saves_frees_what_it_replaces_and_at_the_end_all(tmp_path):
    run = FakeRun(tmp_path, prompts=100, changed=10)
    sizes = []
    for _ in range(40):
        run.train()
        run.writer.write_out()
        sizes.append(pool_bytes(tmp_path))
    assert run.kept.held_bytes == 0 and contents(run.bank, run.state, run.kept) == run.saved[40]
    assert max(sizes) < 2 * sizes[0]  # five times that was written
    run.writer.finish()
    assert pool_bytes(tmp_path) == 0


def test_prune_frees_what_deleted_checkpoints_needed(tmp_path, cli):
    run = FakeRun(tmp_path, changed=20).run(1)
    one = pool_bytes(tmp_path)
    run.run(5)
    for step in range(1, 6):
        shutil.rmtree(run.at(step))
    run.at(6).rename(tmp_path / "best")
    with held_elsewhere("lock_run(path)", tmp_path):
        assert "is in use by" in cli("kept", tmp_path, "prune")[2]
    assert pool_bytes(tmp_path) > 2 * one
    assert "Freed" in cli("kept", tmp_path, "prune")[1]
    files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.rglob("*.tokens")}
    assert sum(files.values()) < 1.25 * one and stored(tmp_path / "best") == run.saved[6]
    shutil.rmtree(tmp_path / "best")
    assert (cli("kept", tmp_path, "prune")[0], pool_bytes(tmp_path)) == (0, 0)
    assert "has no kept_responses folder" in cli("kept", tmp_path / "typo", "prune")[2]


def pruned_on_a_full_disk(cli, folder):
    """The status and the words of `kept prune`."""
    said = folder.with_name("said.json")
    outcome = []
    assert on_a_full_disk(
        folder, lambda: outcome.extend(cli("kept", folder, "prune")), lambda _: write_json(said, outcome)
    )
    status, output, error = read_json(said)
    return status, output + error


@pytest.mark.parametrize("killed", [False, True])
def test_prune_frees_space_on_a_full_disk(tmp_path, cli, monkeypatch, killed):
    monkeypatch.setattr("retain_grpo.util.lock.LEASE_SECONDS", 0.3)
    run = FakeRun(tmp_path / "run", changed=20).run(1)
    one = used_bytes(run.folder, "*.tokens")
    run.run(5)
    for step in range(1, 6):
        shutil.rmtree(run.at(step))
    for path in run.folder.glob("kept_responses/*"):
        if path.stat().st_nlink == 1:
            flip(path, 3)  # so that no room is spent on saving what nothing needs
    if killed:  # the run's lease stays, and taking it over needs room
        with held_elsewhere(
            "lock_run(path)", run.folder, "import retain_grpo.util.lock as l; l.LEASE_SECONDS = 0.3"
        ) as holder:
            holder.kill()
    status, said = pruned_on_a_full_disk(cli, run.folder)
    assert status == 0 and "Freed" in said
    assert used_bytes(run.folder, "*.tokens") < 1.25 * one and stored(run.at(6)) == run.saved[6]


def test_prune_with_no_room_to_rewrite_a_file_says_what_it_needs(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 30_000)  # one file, of which half is still needed
    run = FakeRun(tmp_path / "run", changed=20).run(2)
    shutil.rmtree(run.at(1))
    status, said = pruned_on_a_full_disk(cli, run.folder)
    assert status == 2 and "Nothing is lost. Clear 8 MB on that disk" in said
    assert stored(run.at(2)) == run.saved[2]


def test_prune_on_a_full_disk_leaves_a_live_run_alone(tmp_path, cli):
    run = FakeRun(tmp_path / "run")
    run.train()
    run.writer.write_out()

    def afterwards(_error):
        assert "is in use by" in said[0] and contents(run.bank, run.state, run.kept) == run.saved[1]

    said = []
    with held_elsewhere("lock_run(path)", run.folder):
        on_a_full_disk(run.folder, lambda: said.append(cli("kept", run.folder, "prune")[2]), afterwards)


def test_a_run_never_goes_on_without_its_lease(tmp_path):
    run = FakeRun(tmp_path / "run").run(1)

    def afterwards(error):
        assert isinstance(error, OSError)

    assert on_a_full_disk(run.folder, lambda: run_folder.lock_run(run.folder), afterwards)


def test_prune_frees_the_tokens_of_a_save_that_did_not_end(tmp_path):
    run = FakeRun(tmp_path, changed=40).run(1)
    one = used_bytes(tmp_path, "*.tokens")
    (run.run(1).at(2) / checkpoint.STATE_FILE).unlink()  # which is written last
    shutil.rmtree(run.at(2) / "actor")  # and verl writes after us
    both = used_bytes(tmp_path, "*.tokens")
    assert run_folder.prune(tmp_path) == both - one
    assert used_bytes(tmp_path, "*.tokens") == one and stored(run.at(1)) == run.saved[1]


def test_prune_spares_a_checkpoint_whose_state_is_away_for_the_moment(tmp_path):
    run = FakeRun(tmp_path / "run", changed=40).run(2)
    state = run.at(1) / checkpoint.STATE_FILE
    away = state.rename(tmp_path / "away.npz")
    run_folder.prune(run.folder)
    away.rename(state)
    assert stored(run.at(1)) == run.saved[1]


def test_a_flipped_bit_costs_one_response_and_no_later_save(tmp_path, caplog):
    run = FakeRun(tmp_path, changed=0).run(1)
    others = {key: arrays for key, arrays in responses_in(run.at(1)).items() if key != KEY}
    flip_in_record(run)
    for step in (2, 3):
        run.writer.save(step, run.bank, checkpoint.State(sampled=[KEY, "unsolved"]), lambda: None)
        assert responses_in(run.at(step)) == others
        assert checkpoint.read(run.at(step), verify=True).state.sampled == ["unsolved"]
    assert caplog.text.count("1 kept responses are dropped") == 1 and KEY in caplog.text


def test_a_save_that_missed_a_flipped_bit_still_resumes_and_a_later_one_finds_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(run_tokens, "CHECKED_BYTES", 5000)  # a fifth of the store
    first = FakeRun(tmp_path, changed=0).run(1)
    oldest = next(iter(first.kept))  # checked last
    flip_in_record(first, oldest)
    first.writer.save(2, first.bank, first.state, lambda: None)
    run = FakeRun(tmp_path, resumed=first.at(2))
    assert len(run.kept) == 40 and "dropped" not in caplog.text
    for step in range(3, 10):
        run.writer.save(step, run.bank, first.state, lambda: None)
    assert set(responses_in(run.at(9))) == set(first.kept) - {oldest}
    assert len(FakeRun(tmp_path, resumed=first.at(2)).kept) == 40  # the repair of the pool has not cut into it


@pytest.mark.parametrize("offset", [3, 110])  # in the header, and in the index
def test_a_flipped_bit_before_the_records_costs_nothing(tmp_path, offset):
    run = FakeRun(tmp_path / "run", changed=0).run(1)
    for path in run.folder.glob("kept_responses/*.tokens"):
        flip(path, offset)
    run.run(1)
    assert stored(shutil.copytree(run.at(2), tmp_path / "copy"))[2] == run.saved[1][2]


def test_a_bit_anywhere_in_a_token_file_costs_at_most_one_response_and_never_the_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 1 << 20)
    kept = KeptResponses()
    for key in range(12):  # two digits in the header, and records with and without each optional array
        kept.keep(key, KeptResponse.of([key], [7, 8], [-1, -2] if key % 2 else None, [0, 1] if key % 3 else None))
    records = {key: segment.encode(kept[key]) for key in kept}
    folder = tmp_path / "global_step_1"
    checkpoint.save(folder, PromptMemoryBank(), checkpoint.State(), kept)
    (path,) = folder.glob("kept_tokens/*")
    owners = [key for key, record in records.items() for _ in record]
    before_the_records = path.stat().st_size - len(owners)
    header = path.read_bytes().index(b"\n") + 1
    for offset, owner in enumerate([None] * before_the_records + owners):
        # Each bit of the header's numbers and of its end makes another kind of damage.
        for bit in range(8) if 42 <= offset < 62 or offset == header - 1 else [offset % 8]:
            flip(path, offset, bit)
            resumed = checkpoint.read(folder).kept
            found = dict(resumed.disk.records(entry.digest for entry in resumed.entries()))
            assert list(found.values()) == [records[key] for key in records if key != owner], (offset, bit)
            flip(path, offset, bit)


@pytest.mark.parametrize("offset", [3, 42, 125])  # in the header, its version, and the index
def test_a_resume_mends_a_file_that_is_damaged_before_its_records(tmp_path, cli, offset):
    first = FakeRun(tmp_path / "run", changed=0).run(1)
    for path in first.folder.glob("kept_responses/*.tokens"):
        flip(path, offset, bit=1)
    status, _, error = cli("kept", first.at(1))
    assert status == 0 and "is damaged before its records. No response of this checkpoint is lost" in error
    second = FakeRun(tmp_path / "next_stage", changed=0, resumed=first.at(1)).run(1)
    assert stored(second.at(2))[2] == first.saved[1][2]
    assert not checkpoint.read(second.at(2), verify=True).damage


@pytest.mark.parametrize("sample", ["v2/run", "v3", "v4", "release_0.2.0/run"])
def test_a_flipped_bit_in_the_token_files_of_an_earlier_release(tmp_path, caplog, sample):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "run") / "global_step_1"
    whole = checkpoint.read(folder, verify=True).kept
    for path in set(folder.parent.glob("kept_responses/*")) | set(folder.glob("kept_tokens/*")):
        for offset in range(0, path.stat().st_size, 3):
            flip(path, offset, offset % 8)
            resumed = checkpoint.read(folder).kept
            readable = {digest for digest, _ in resumed.disk.records(each.digest for each in resumed.entries())}
            assert len({each.digest for each in whole.entries()} - readable) <= 1
            flip(path, offset, offset % 8)
    assert sample == "v4" or "kept responses are dropped" in caplog.text


def test_a_token_file_of_zeros_is_not_taken_for_empty_records(tmp_path):
    run = FakeRun(tmp_path, prompts=2).run(1)
    (path,) = run.at(1).glob("kept_tokens/*")
    path.write_bytes(bytes(113 + 9 * 36))  # as long as a header, and nine records of no tokens with their index
    with pytest.raises(RetainError, match=f"2 kept responses .* cannot be read. {path} is damaged. "):
        checkpoint.read(run.at(1))


def test_tokens_that_the_pool_loses_come_back_from_the_latest_checkpoint(tmp_path):
    run = FakeRun(tmp_path).run(2)
    shutil.rmtree(tmp_path / "kept_responses")
    with pytest.raises(LostTokens, match="no longer in"):
        run.kept[KEY]
    run.writer.tokens.recover()
    assert contents(run.bank, run.state, run.kept) == run.saved[2]


def test_a_reader_follows_the_trimming_of_a_live_run(tmp_path):
    run = FakeRun(tmp_path, keep=1, changed=20).run(1)
    edited = checkpoint.read(run.at(1))
    shutil.copytree(run.at(1), tmp_path / "spared", copy_function=os.link)
    for key in list(edited.kept)[::2]:
        edited.kept.remove(key)
    state_file.write(tmp_path / "spared" / checkpoint.STATE_FILE, 1, edited.state, edited.kept)
    reader = checkpoint.read(tmp_path / "spared")
    before, size = stored(tmp_path / "spared"), sum(path.stat().st_size for path in tmp_path.glob("spared/*/*"))
    run.run(8)
    assert sum(path.stat().st_size for path in tmp_path.glob("spared/*/*")) < size
    assert contents(reader.bank, reader.state, reader.kept) == before and not reader.kept.disk.damage


def busy_run(folder):
    """A run whose next write, save and end will also rotate, trim and delete."""
    run = FakeRun(folder, keep=1, prompts=12, changed=4).run(4)
    run.train()
    return run


def test_a_kill_at_any_file_operation_between_saves_or_at_the_end(tmp_path):
    run = busy_run(tmp_path / "run")
    for _ in after_each_kill(run.folder, lambda: (run.writer.write_out(), run.writer.finish())):
        assert stored(run.at(4)) == run.saved[4]


@pytest.mark.slow
@pytest.mark.parametrize("writes_out", [True, False])
def test_a_full_disk_at_any_file_operation_loses_nothing_on_disk_or_in_memory(tmp_path, writes_out):
    run = busy_run(tmp_path / "run")

    def work():
        if writes_out:
            run.writer.write_out()
        run.save()

    def afterwards(error):
        marked = checkpoint.marked_step(run.folder)
        assert (error is None) == (marked == 5) and (error is None or error.errno == errno.ENOSPC)
        assert stored(run.at(marked)) == run.saved[marked]
        assert contents(run.bank, run.state, run.kept) == run.saved[5]
        assert stored(run.run(1).at(6)) == run.saved[6]

    assert at_each_full_disk(run.folder, work, afterwards) > 15


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_file_operation_of_a_pack_an_edit_or_a_next_stages_launch(tmp_path, fault):
    run = FakeRun(tmp_path / "runs" / "first", prompts=8, changed=3).run(2)
    folder = run.at(2)
    shutil.rmtree(folder / "kept_tokens")  # as release 0.2.0 left it, so that there is something to pack

    def work():
        FakeRun(tmp_path / "runs" / "second", resumed=folder)
        edits.pack(folder)
        opened = checkpoint.read(folder)
        opened.kept.remove(KEY)
        edits.commit(opened, {KEY})

    def afterwards(error=None):
        if KEY not in checkpoint.read(folder).kept:
            edits.undo(folder)
        second = FakeRun(tmp_path / "runs" / "second", resumed=folder)
        edits.pack(folder)
        shutil.rmtree(run.folder / "kept_responses")
        assert stored(folder) == run.saved[2] == contents(second.bank, run.state, second.kept)

    if fault == "kill":
        for _ in after_each_kill(tmp_path / "runs", work):
            afterwards()
    else:
        assert at_each_full_disk(tmp_path / "runs", work, afterwards) > 10


def test_after_an_edit_that_found_no_room_undo_takes_back_the_one_before(tmp_path):
    run = FakeRun(tmp_path / "run", prompts=4).run(1)

    def delete(key):
        opened = checkpoint.read(run.at(1))
        opened.kept.remove(key)
        edits.commit(opened, {key})

    def afterwards(error):
        if error is not None:
            edits.undo(run.at(1))
            assert stored(run.at(1)) == run.saved[1]

    delete(KEY)
    assert at_each_full_disk(run.folder, lambda: delete("s|1|0"), afterwards) >= 8


def test_a_full_disk_between_saves_does_not_stop_the_run(tmp_path, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = FakeRun(tmp_path)
    run.train()
    monkeypatch.setattr(os, "fsync", full)
    run.writer.write_out()
    assert "stay in memory" in caplog.text and contents(run.bank, run.state, run.kept) == run.saved[1]


@pytest.mark.parametrize("name", ["global_step_2_best", "best", "best_global_step_2"])
def test_a_renamed_checkpoint_is_a_checkpoint(tmp_path, cli, name):
    run = FakeRun(tmp_path).run(2)
    folder = run.at(2).rename(tmp_path / name)
    assert stored(folder) == run.saved[2]
    assert cli("kept", folder, "delete", "--key", KEY)[0] == cli("bank", folder)[0] == 0
    assert "39 kept responses" in cli("kept", folder)[1]
    shutil.rmtree(run.at(1))
    assert f"Name one, such as {folder}" in cli("kept", tmp_path)[2]


def test_a_state_file_from_another_step_is_refused(tmp_path):
    run = FakeRun(tmp_path).run(3)
    for step in (1, 3):
        shutil.copy(run.at(step) / checkpoint.STATE_FILE, run.at(2))
        with pytest.raises(RetainError, match=f"saved at step {step}, and the bank beside it at step 2"):
            stored(run.at(2))


def test_a_state_file_of_release_0_2_is_dated_by_its_history(tmp_path, caplog):
    released = SAMPLES / "release_0.2.0" / "run"
    run = shutil.copytree(released, tmp_path / "run")
    for source, target in ((1, 2), (2, 1)):
        shutil.copy(released / f"global_step_{source}" / checkpoint.STATE_FILE, run / f"global_step_{target}")
    with pytest.raises(RetainError, match="saved at step 2, and the bank beside it at step 1"):
        stored(run / "global_step_1")
    stored(run / "global_step_2")
    assert "seems to be from step 1, and the bank beside it is from 2" in caplog.text


def test_a_state_file_that_does_not_fit_in_memory_is_named(monkeypatch):
    def too_large(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", too_large)
    with pytest.raises(RetainError, match=r"retain_state\.npz is too large"):
        checkpoint.load(SAMPLES / "v1" / "global_step_1", KeptResponses())
