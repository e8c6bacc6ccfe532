"""Kills a piece of work at each of its file operations in turn."""

import os
import shutil
import signal
import sys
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
