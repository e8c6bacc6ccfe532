"""Makes verl's timers and ours count the CPU time of all of a run's workers, which other programs hardly change.

A run loads it as `actor_rollout_ref.model.external_lib`. `QuickLauncher` forks all workers into one session.
"""

import os
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import codetiming._timer
import psutil

from retain_grpo.cpu.launch import session_members
from retain_grpo.training.step import reporter

_seconds: dict[int, float] = {}  # by process. One that has ended keeps its last figure


@cache
def _workers() -> list[psutil.Process]:
    """The run's processes. All have started by the time that anything is timed."""
    return session_members(os.getsid(0))


def _cpu_seconds() -> float:
    for worker in _workers():
        with suppress(psutil.NoSuchProcess):
            used = worker.cpu_times()
            _seconds[worker.pid] = used.user + used.system
    return sum(_seconds.values())


for module in (codetiming._timer, reporter):
    vars(module)["time"] = SimpleNamespace(perf_counter=_cpu_seconds)
