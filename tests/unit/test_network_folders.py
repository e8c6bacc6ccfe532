"""Folders on network file systems, whose faults are played by replacing the system calls."""

import errno
import fcntl
import os
import signal
from itertools import count

import pytest

from retain_grpo import RetainError
from retain_grpo.store.journal import Journal
from retain_grpo.store.run_folder import check_run_folder, lock_run
from retain_grpo.util import lock
from retain_grpo.util.files import check_writable
from support.kills import killed_at
from support.locks import held_elsewhere, take_over

LEASE_SECONDS = 3
# As under NFS's nolock: the other node's lock is granted there, and this node never hears of it.
OTHER_NODE = f"""
import fcntl, socket, retain_grpo.util.lock
fcntl.flock = fcntl.lockf = lambda *_: None
socket.gethostname = lambda: "node-2"
retain_grpo.util.lock.LEASE_SECONDS = {LEASE_SECONDS}
"""


def failing_with(code):
    def fail(*_arguments, **_keywords):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.slow
def test_a_run_on_another_node_is_seen_though_locks_are_local_until_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    with held_elsewhere("lock_run(path)", tmp_path, setup=OTHER_NODE) as first:
        with pytest.raises(RetainError, match=f"{tmp_path} is in use by process {first.pid} on node-2"):
            lock_run(tmp_path)
        first.kill()
        first.wait()
        lock_run(tmp_path).release()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_second_writer_is_refused_where_there_are_no_locks_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOSYS))
    with held_elsewhere("lock_run(path)", tmp_path, setup=OTHER_NODE), pytest.raises(RetainError, match="node-2"):
        lock_run(tmp_path)


@pytest.mark.slow
def test_a_holder_that_was_suspended_and_replaced_is_told_as_soon_as_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    checks = """
import atexit
@atexit.register
def check():
    try:
        held.check()
    except Exception as error:
        print(error, flush=True)
"""
    with held_elsewhere("lock_run(path)", tmp_path, setup=OTHER_NODE + checks) as first:
        first.send_signal(signal.SIGSTOP)
        try:
            second = lock_run(tmp_path)
        finally:
            first.send_signal(signal.SIGCONT)
        assert f"lost its lock on {tmp_path}" in first.communicate()[0].decode()
    second.check()
    second.release()


def test_a_journal_that_has_lost_its_lease_keeps_its_records_and_takes_no_more(tmp_path):
    journal = Journal(tmp_path / "work.jsonl", "work", 1, {})
    journal.append([{"done": 1}])
    os.link(tmp_path / ".work.jsonl.lease", tmp_path / "backup")  # as `cp -al` does, which costs no lease
    journal.append([{"done": 2}])
    take_over(tmp_path / ".work.jsonl.lease")
    with pytest.raises(RetainError, match=f"lost its lock on {journal.path}"):
        journal.append([{"done": 3}])
    with pytest.raises(RetainError, match="lost its lock"):
        journal.rewrite(lambda _: {"done": 0})
    journal.close()
    assert list(journal) == [{"done": 1}, {"done": 2}] and (tmp_path / ".work.jsonl.lease").exists()


def test_a_kill_at_any_file_operation_of_the_lock_keeps_nobody_out(tmp_path, monkeypatch):
    """One of them leaves an empty lease, which names no holder."""
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    run = tmp_path / "run"
    run.mkdir()
    leases = []
    for operation in count(1):
        if not killed_at(operation, lambda: lock_run(run).release()):
            break
        leases += [path.read_bytes() for path in run.glob("*.lease")]
        lock_run(run).release()
    assert b"" in leases


def test_a_sound_folder_passes_and_is_not_created(tmp_path):
    assert check_run_folder(tmp_path / "runs" / "new") == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("call", "code", "named"),
    [
        ("replace", errno.ENOSYS, "rename a file.*Function not implemented"),
        ("fsync", errno.EDQUOT, "write a file.*quota"),
        ("mkdir", errno.EROFS, "create a folder.*Read-only"),
        ("utime", errno.EPERM, "touch a file.*not permitted"),
    ],
)
def test_a_folder_that_lacks_what_we_use_is_refused(tmp_path, monkeypatch, call, code, named):
    monkeypatch.setattr(os, call, failing_with(code))
    with pytest.raises(RetainError, match=f"{tmp_path}/run: we cannot {named}"):
        check_run_folder(tmp_path / "run")
    with pytest.raises(RetainError, match=named):
        check_writable(tmp_path / "result.json")
    assert not list(tmp_path.iterdir())


def test_a_file_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(RetainError, match="Not a directory"):
        check_run_folder(tmp_path / "run" / "checkpoints")


def test_the_cost_of_having_no_hard_links_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing_with(errno.EPERM))
    (warning,) = check_run_folder(tmp_path)
    assert "no hard links" in warning
