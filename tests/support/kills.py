"""Kills a piece of work, or fills its disk, at each of its file operations in turn."""

import errno
import os
import shutil
import signal
import sys
import traceback
from itertools import count


def killed_at(operation, work):
    """Do `work` in a child that gets SIGKILL as it starts that file operation. False if it ended before."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    operations = count(1)

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "os.fsync")
        if changes and next(operations) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    status = 1
    try:
        sys.addaudithook(watch)
        work()
        status = 0
    finally:
        os._exit(status)


def after_each_kill(folder, work):
    """Yields once for each file operation of `work`, with the folder as a kill there leaves it."""
    start = shutil.copytree(folder, folder.with_name("start"))
    for operation in count(1):
        if not killed_at(operation, work):
            assert operation > 5
            return
        yield
        shutil.rmtree(folder)
        shutil.copytree(start, folder)


def full_at(operation, work, afterwards):
    """Do `work` in a child whose disk is full from that file operation on. False if it ended before.

    The child then gets its room back, and must pass `afterwards`, which is given the error that `work` raised, or None.
    """
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 2), f"the child failed after a full disk at operation {operation}"
        return status == 2
    begun, watching = 0, True

    def watch(event, arguments):
        nonlocal begun
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        makes = event == "os.mkdir" and not os.path.exists(arguments[0])
        if watching and (writes or makes or event in ("os.rename", "os.link", "os.fsync")):
            begun += 1
            if begun >= operation:
                raise OSError(errno.ENOSPC, "No space left on device")

    status, error = 1, None
    try:
        sys.addaudithook(watch)
        try:
            work()
        except OSError as raised:
            error = raised
        watching = False
        afterwards(error)
        status = 2 if begun >= operation else 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
