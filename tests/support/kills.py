"""Kills a piece of work, or fills its disk, at each of its file operations in turn.

The operations are `create`, `mkdir`, `link`, `write`, `sync`, `rename` and `remove`. Each write to a file takes two,
so a fault strikes both before its first byte and half way through. One that would change nothing does not count. The
work is done in a forked child. No fault here is a power cut, so a sync does not wait for the disk.
"""

import errno
import io
import os
import shutil
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

from support.disk import used_bytes

_NEED_ROOM = ("create", "mkdir", "link", "write", "sync")
_STRUCK = 2  # a child's exit status


def killed_at(operation, work):
    """Do `work` in a child that gets SIGKILL as it starts that file operation. False if it ended before."""
    operations = count(1)

    def strike(_kind, _size):
        if next(operations) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    def child():
        _watch(strike)
        work()

    status = _forked(child)
    assert status in (0, -signal.SIGKILL), f"the child failed before operation {operation}"
    return status != 0


def after_each_kill(folder, work):
    """Yields once for each file operation of `work`, with the folder as a kill there leaves it."""
    for operation in _each_operation(folder):
        if not killed_at(operation, work):
            assert operation > 5
            return
        yield


def full_at(operation, work, afterwards):
    """Do `work` in a child whose disk is full from that operation on, of those that need room. False if it ended first.

    Renaming and removing still work, but what they free is taken by others. The child then gets its room back, and must
    pass `afterwards`, which is given the OSError that `work` raised, or None.
    """
    operations = count(1)
    return _without_room(lambda _size: next(operations) >= operation, work, afterwards)


def at_each_full_disk(folder, work, afterwards):
    """Call `full_at` for each operation of `work`, with the folder as it is now. Returns how many there were."""
    for operation in _each_operation(folder):
        if not full_at(operation, work, afterwards):
            return operation - 1


def on_a_full_disk(folder, work, afterwards):
    """As `full_at`, on a disk that the folder fills to the last byte. What `work` frees there, it can use."""
    size = used_bytes(folder)
    return _without_room(lambda more: used_bytes(folder) + max(more, 1) > size, work, afterwards)


def _without_room(lacks_room_for, work, afterwards):
    struck, watching = False, True

    def strike(kind, size):
        nonlocal struck
        if watching and kind in _NEED_ROOM and lacks_room_for(size):
            struck = True
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def child():
        nonlocal watching
        _watch(strike)
        error = None
        try:
            work()
        except OSError as raised:
            error = raised
        watching = False
        afterwards(error)
        return _STRUCK if struck else 0

    status = _forked(child)
    assert status in (0, _STRUCK), "the child failed on a full disk: see its traceback"
    return status == _STRUCK


def _forked(child):
    """The exit status of a fork that calls `child`."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        status = child() or 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(status)


def _watch(strike):
    """From now on, call `strike(kind, bytes)` before each file operation of this process. It cannot be undone.

    Python raises no audit event for a write or a sync, so those calls are replaced.
    """
    path_open, os_write = Path.open, os.write

    class WatchedFile(io.FileIO):
        owes_a_half = False

        def write(self, data):
            part = data if self.owes_a_half else data[: (len(data) + 1) // 2]
            strike("write", len(part))
            self.owes_a_half = len(part) < len(data)
            return super().write(part)

    def watched_open(path, mode="r", *arguments, **options):
        if mode in ("r", "rb"):
            return path_open(path, mode, *arguments, **options)
        assert mode in ("wb", "ab", "xb"), f"writes in mode {mode} would go unwatched"
        return io.BufferedWriter(WatchedFile(path, mode, opener=os.open))

    def watched_write(descriptor, data):
        strike("write", len(data))
        return os_write(descriptor, data)

    def audit(event, arguments):
        if event == "open" and arguments[2] & os.O_CREAT:
            if arguments[1] is not None:  # a file object. Ours goes on to os.open, which has no mode
                assert sys._getframe(1).f_code is watched_open.__code__, f"writes to {arguments[0]} would go unwatched"
            elif not os.path.exists(arguments[0]):
                strike("create", 0)
        elif event == "os.mkdir" and not os.path.exists(arguments[0]):
            strike("mkdir", 0)
        elif event in ("os.link", "os.rename"):
            strike(event.removeprefix("os."), 0)
        elif event in ("os.remove", "os.rmdir") and (arguments[1] != -1 or os.path.lexists(arguments[0])):
            strike("remove", 0)

    sys.dont_write_bytecode = True
    Path.open, os.write = watched_open, watched_write
    os.fsync = lambda _descriptor: strike("sync", 0)
    sys.addaudithook(audit)


def _each_operation(folder):
    """Counts from 1, and puts the folder back as it was before each further turn."""
    start = folder.with_name(f"{folder.name}_at_the_start")
    _copy(folder, start)
    for operation in count(1):
        yield operation
        shutil.rmtree(folder)
        _copy(start, folder)


def _copy(source, target):
    """Copy a folder as `cp -a` does. Files that are hard links to each other stay so."""
    copies = {}

    def copy_or_link(path, copy):
        first = copies.setdefault(os.stat(path).st_ino, copy)
        return shutil.copy2(path, copy) if first == copy else os.link(first, copy)

    shutil.copytree(source, target, copy_function=copy_or_link)
