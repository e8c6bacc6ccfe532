"""Saves, rotation, kills and damage, on a run's folder."""

import errno
import os
import shutil

import pytest

from retain_grpo import RetainError
from retain_grpo.store import checkpoint, edits, pool
from retain_grpo.store.catalogue import Catalogue
from support.checkpoints import FakeRun, stored
from support.damage import each_damage, flip
from support.disk import used_bytes
from support.kills import after_each_kill


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """So that forty short responses fill several. No test here cuts the power, so none waits for the disk."""
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 1500)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def pool_files(run):
    return {path: path.stat().st_size for path in (run.folder / "kept_responses").iterdir()}


def steps_with_state(run):
    return [checkpoint.step_of(folder) for folder in checkpoint.with_state(run.folder)]


def test_a_save_writes_what_changed_and_every_checkpoint_stays_whole(tmp_path):
    run = FakeRun(tmp_path, prompts=200, changed=4).run(1)
    first = sum(pool_files(run).values())
    run.run(5)
    assert sum(pool_files(run).values()) - first == pytest.approx(5 * first * 4 / 200, rel=0.25)
    assert {step: stored(run.at(step)) for step in range(1, 7)} == run.saved


def test_a_response_that_gains_log_probabilities_is_stored_again(tmp_path):
    run = FakeRun(tmp_path, changed=0).run(1)
    key = run.kept.unscored()[0]
    run.kept.set_log_probs({key: [-1.0] * 30})
    run.run(1)
    assert stored(run.at(2)) == run.saved[2] != stored(run.at(1))


@pytest.mark.slow
@pytest.mark.parametrize("changed", [4, 100])
def test_rotation_follows_verls_and_the_pool_stops_growing(tmp_path, changed):
    run = FakeRun(tmp_path, keep=3, prompts=200, changed=changed).run(1)
    first = sum(pool_files(run).values())
    for step in range(2, 30):
        run.run(1)
        assert steps_with_state(run) == list(range(max(1, step - 2), step + 1))
        assert sum(pool_files(run).values()) < 1.35 * first * (1 + 2 * changed / 200)
    assert all(stored(run.at(step)) == run.saved[step] for step in (27, 28, 29))
    with pytest.raises(RetainError, match=r"max_actor_ckpt_to_keep.*prompt_memory_bank\.json"):
        stored(run.at(1))


def test_rotation_spares_what_verl_or_the_user_has_kept(tmp_path):
    earlier = FakeRun(tmp_path).run(2)
    shutil.rmtree(earlier.at(1) / "actor")
    earlier.at(1).rename(tmp_path / "best")
    run = FakeRun(tmp_path, keep=1, resumed=earlier.at(2), seed=1).run(1)
    edits.pack(run.at(3))
    run.run(20)
    assert steps_with_state(run) == [2, 3, 23]  # verl rotates only what its own launch has saved
    assert [stored(tmp_path / "best"), stored(run.at(2))] == list(earlier.saved.values())
    assert stored(run.at(3)) == run.saved[3]


def test_without_rotation_only_a_deleted_folder_frees_space(tmp_path):
    run = FakeRun(tmp_path, changed=40).run(2)
    shutil.rmtree(run.at(1) / "actor")
    before = sum(pool_files(run.run(1)).values())
    assert stored(run.at(1)) == run.saved[1]
    shutil.rmtree(run.at(1))
    assert sum(pool_files(run.run(1)).values()) == pytest.approx(before, rel=0.03)


def flip_in_member(state, name):
    """Flip a bit in one of the arrays of a state file. Returns the bytes that the file had."""
    content = state.read_bytes()
    flip(state, content.index(f"{name}.npy".encode()) + 60)
    return content


@pytest.mark.parametrize("links", [True, False])
def test_a_damaged_state_keeps_what_it_could_need_and_freeing_goes_on(tmp_path, caplog, links):
    first = FakeRun(tmp_path, changed=40).run(1)
    store = disk_use(tmp_path)
    first.run(2)
    shutil.rmtree(first.at(2))
    state = (first.at(1) if links else without_links(first.at(1))) / checkpoint.STATE_FILE
    content = flip_in_member(state, "kept_digest")
    FakeRun(tmp_path, keep=1, changed=40, resumed=first.at(3), seed=1).run(6).writer.finish()
    # Steps 1, 3 and 9 stay. With no links to go by, so does what the pool still had of step 2.
    assert disk_use(tmp_path) == pytest.approx((3 if links else 4) * store, rel=0.05)
    assert caplog.text.count(f"{state} is missing or damaged") == 1
    state.write_bytes(content)
    assert stored(first.at(1)) == first.saved[1]


@pytest.mark.parametrize(("links", "left"), [(True, [5]), (False, [1, 5])])
def test_rotation_goes_on_past_a_damaged_state(tmp_path, links, left):
    run = FakeRun(tmp_path, keep=1).run(1)
    flip_in_member((run.at(1) if links else without_links(run.at(1))) / checkpoint.STATE_FILE, "header")
    assert steps_with_state(run.run(4)) == left


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "seed"), [(1, 0), (2, 1)])
def test_a_kill_at_any_file_operation_of_a_save_and_its_rotation(tmp_path, keep, seed):
    run = FakeRun(tmp_path / "run", keep, prompts=10, changed=3, seed=seed).run(6)
    before = pool_files(run).items()
    run.train()
    marks, pool_shrank = set(), False
    for _ in after_each_kill(run.folder, run.save):
        marked = checkpoint.marked_step(run.folder)
        marks.add(marked)
        pool_shrank |= bool(before - pool_files(run).items())
        for step in {marked, *(checkpoint.step_of(path.parent) for path in run.folder.glob("*/actor"))}:
            assert stored(run.at(step)) == run.saved[step]
        resumed = FakeRun(run.folder, keep, prompts=10, changed=3, seed=9, resumed=run.at(marked)).run(1)
        assert stored(resumed.at(marked + 1)) == resumed.saved[marked + 1]
        assert not list(run.folder.glob("kept_responses/.*"))
    assert marks == {6, 7} and pool_shrank


@pytest.mark.slow
def test_a_kill_while_a_run_that_went_back_overwrites_the_latest_checkpoint(tmp_path):
    first = FakeRun(tmp_path / "run", prompts=6, changed=2).run(3)
    second = FakeRun(first.folder, prompts=6, changed=2, seed=1, resumed=first.at(2))
    second.train()
    for _ in after_each_kill(first.folder, second.save):
        marked = checkpoint.marked_step(first.folder)
        owner = second if (first.at(marked) / "actor" / "seed").read_text() == "1" else first
        assert stored(first.at(marked)) == owner.saved[marked]


def test_a_kill_at_any_file_operation_of_an_edit(tmp_path):
    run = FakeRun(tmp_path / "run").run(2)

    def delete_one():
        opened = checkpoint.read(run.at(2))
        opened.kept.remove("s|0|0")
        edits.commit(opened, {"s|0|0"})

    for _ in after_each_kill(run.folder, delete_one):
        if len(stored(run.at(2))[2]) == 39:
            edits.undo(run.at(2))
        assert stored(run.at(2)) == run.saved[2]
    FakeRun(run.folder, resumed=run.at(2), seed=1).run(1)  # frees what nothing needs
    edits.undo(run.at(2))
    assert stored(run.at(2)) == run.saved[2]


@pytest.mark.parametrize("name", ["*/prompt_memory_bank.json", "*/retain_state.npz", "*/kept_tokens/*"])
def test_damage_is_read_right_or_named(tmp_path, name):
    run = FakeRun(tmp_path, prompts=6).run(1)
    path = next(tmp_path.glob(name))
    named = 0
    for _ in each_damage(path, 400):
        try:
            found = stored(run.at(1))
        except RetainError as error:
            assert str(path) in str(error)
            named += 1
        else:
            assert found == run.saved[1]
    assert named > 200


def test_repair_costs_only_the_damaged_response(tmp_path, cli):
    run = FakeRun(tmp_path, changed=0).run(1)
    responses = {key: run.kept[key] for key in run.kept}
    path = next(iter(pool_files(run)))
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    assert f"retain-grpo kept {run.at(1)} repair" in cli("kept", tmp_path)[2]
    assert "Deleted 1 responses" in cli("kept", tmp_path, "repair")[1]
    left = stored(run.at(1))[2]
    assert len(left) == 39 and all(each in run.saved[1][2] for each in left)
    resumed = FakeRun(tmp_path, changed=0, resumed=run.at(1))
    (key,) = set(run.kept) - set(resumed.kept)
    resumed.kept.keep(key, responses[key])  # the same response, kept again, does not lean on the damaged copy
    assert stored(resumed.run(1).at(2)) == resumed.saved[2]


def without_links(folder):
    """The checkpoint as release 0.2.0 left it, with its tokens in the run's pool alone."""
    shutil.rmtree(folder / "kept_tokens")
    return folder


def disk_use(folder):
    return used_bytes(folder, "*.tokens")


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("keep", [None, 3])
def test_a_checkpoint_is_whole_by_itself_when_verl_gets_it_and_stays_so(tmp_path, monkeypatch, keep, hard_links):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    run = FakeRun(tmp_path / "run", keep)
    save_as_verl = run._save_as_verl

    def upload_and_save():
        shutil.copytree(run.at(run.step), tmp_path / "uploaded" / str(run.step))
        save_as_verl()

    run._save_as_verl = upload_and_save
    run.run(16)
    assert {step: stored(tmp_path / "uploaded" / str(step)) for step in range(1, 17)} == run.saved
    assert disk_use(tmp_path / "uploaded" / "16") < 3 * disk_use(tmp_path / "uploaded" / "1")
    shutil.rmtree(run.folder / "kept_responses")
    assert steps_with_state(run) == list(range(14 if keep else 1, 17))
    assert all(stored(run.at(step)) == run.saved[step] for step in steps_with_state(run))


def test_nothing_in_a_checkpoint_changes_between_verls_callback_and_the_next_save(tmp_path):
    run = FakeRun(tmp_path, keep=2)
    save_as_verl, seen = run._save_as_verl, []

    def tokens():
        return {path: path.read_bytes() for path in run.at(run.step).rglob("*.tokens")}

    run._save_as_verl = lambda: (save_as_verl(), seen.append(tokens()))
    for _ in range(12):
        run.run(1)
        assert tokens() == seen[-1] != {}


@pytest.mark.slow
def test_ten_checkpoints_take_less_than_one_and_a_half_times_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "SEGMENT_BYTES", 4000)
    run = FakeRun(tmp_path, keep=10, prompts=500, changed=10).run(1)
    store = disk_use(tmp_path)
    assert max(disk_use(run.run(1).folder) for _ in range(80)) < 1.5 * store


def test_a_checkpoint_of_release_0_2_travels_with_its_pool_or_packed(tmp_path, cli):
    run = FakeRun(tmp_path / "run").run(3)
    copy = shutil.copytree(without_links(run.at(2)), tmp_path / "there" / "global_step_2")
    with pytest.raises(RetainError, match=r"40 kept responses.*bring that folder along"):
        stored(copy)
    shutil.copytree(run.folder / "kept_responses", tmp_path / "there" / "kept_responses")
    assert stored(copy) == run.saved[2]

    assert cli("kept", run.at(2), "delete", "--key", "s|0|0")[0] == 0
    assert cli("kept", run.at(2), "pack")[0] == 0
    alone = shutil.copytree(run.at(2), tmp_path / "alone")
    assert len(stored(alone)[2]) == 39
    edits.undo(alone)
    assert stored(alone) == run.saved[2]
    (tmp_path / "link").symlink_to(without_links(run.at(3)))
    assert stored(tmp_path / "link") == run.saved[3]


def test_the_pool_keeps_what_a_checkpoint_of_release_0_2_needs(tmp_path):
    old = FakeRun(tmp_path).run(1)
    FakeRun(tmp_path, keep=1, resumed=without_links(old.at(1)), seed=1).run(30)
    assert stored(old.at(1)) == old.saved[1]


def test_a_save_over_a_packed_checkpoint_is_not_packed(tmp_path):
    first = FakeRun(tmp_path).run(2)
    edits.pack(first.at(2))
    assert steps_with_state(FakeRun(tmp_path, keep=1, seed=1, resumed=first.at(1)).run(2)) == [1, 3]


def test_a_reader_finds_tokens_that_a_live_run_moves(tmp_path, monkeypatch):
    run = FakeRun(tmp_path).run(1)
    without_links(run.at(1))
    listed, moved = Catalogue._paths, []

    def list_and_move(self):
        paths = listed(self)
        if paths and not moved:
            moved.extend(path.rename(path.with_stem(f"moved{path.stem}")) for path in paths)
        return paths

    monkeypatch.setattr(Catalogue, "_paths", list_and_move)
    assert stored(run.at(1)) == run.saved[1] and moved
