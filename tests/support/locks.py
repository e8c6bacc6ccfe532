"""Another process that holds a lock."""

import subprocess
import sys
from contextlib import contextmanager

from filelock import SoftFileLease

_HOLD = """
import os, sys
from pathlib import Path
from retain_grpo.store.journal import Journal
from retain_grpo.store.run_folder import lock_run
from retain_grpo.util.lock import Lock
path = Path(sys.argv[1])
{}
held = {}
# As a loader's worker would, the child outlives a kill, until its input closes. It gives the signal, since it shares
# the parent's lock for an instant after the fork.
if not os.fork():
    print(flush=True)
sys.stdin.read()
"""


@contextmanager
def held_elsewhere(expression, path, setup=""):
    """Yields the process, once it has run `setup` and evaluated `expression` on `path`."""
    command = [sys.executable, "-c", _HOLD.format(setup, expression), str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        yield process


def take_over(lease):
    """Do to a lease what a process on another node does once the holder has been quiet: put its own in its place."""
    theirs = lease.with_name("theirs")
    with SoftFileLease(theirs):
        claim = theirs.read_bytes()
    lease.unlink()
    lease.write_bytes(claim)
