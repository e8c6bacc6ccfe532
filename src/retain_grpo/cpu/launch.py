"""Runs a command beside a private local Ray that stays on loopback, and leaves no process behind."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from retain_grpo.cpu import fork_server, on_vllm


@contextmanager
def private_ray_environment() -> Iterator[dict[str, str]]:
    """Variables that select the CPU back end and stop Ray and vLLM from contacting other machines."""
    # Ray's sockets live under this folder, and a socket's path holds about 100 characters.
    home = Path(tempfile.mkdtemp(prefix="rg", dir="/tmp"))
    # Without this file Ray asks the cloud metadata addresses who hosts it, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    try:
        yield {
            "VERL_PLATFORM": "cpu",
            "HOME": str(home),
            "TMPDIR": str(home),
            "RAY_TMPDIR": str(home),
            "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
            "HF_DATASETS_CACHE": str(home / "datasets"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets reports each parquet load otherwise
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the node's address
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Ray's hook for `uv run` fails on verl 0.9.0's null working_dir
            # Nobody reads Ray's records of each call, and a step makes thousands.
            "RAY_task_events_report_interval_ms": "0",
            "RAY_enable_metrics_collection": "0",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            # Ray's default is one thread for each process. The trainer and the server take turns, so both may use all.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(psutil.cpu_count(logical=False) or 1)),
            "OMP_WAIT_POLICY": "PASSIVE",
            "PYTHONUNBUFFERED": "1",
            **on_vllm.PRIVATE,
        }
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextmanager
def supervised(
    command: Sequence[str], environment: Mapping[str, str], **options: Any
) -> Iterator["subprocess.Popen[str]"]:
    """Start `command` in a session of its own. On leaving, for any reason, end every process in that session."""
    process = subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        yield process
    finally:
        _end_session(process.pid)
        process.wait()


def _end_session(session: int, spare_leader: bool = False) -> None:
    while members := [member for member in session_members(session) if not (spare_leader and member.pid == session)]:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        time.sleep(0.05)


def session_members(session: int) -> list[psutil.Process]:
    """The live processes of a session. Ray gives its workers process groups of their own, but they stay in it."""
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


class QuickLauncher:
    """Runs main_ppo many times over, with its processes forked from one that has imported verl."""

    def __init__(self, environment: Mapping[str, str], address: str, server_id: int) -> None:
        self._server_id = server_id
        self.environment = environment
        self.python = fork_server.launcher(address)
        # verl 0.9.0 has no runtime_env in its config, and fails on one without env_vars.
        workers = f'py_executable:"{shlex.join(self.python)}",env_vars:{{}}'
        self.worker_override = f"++ray_kwargs.ray_init.runtime_env={{{workers}}}"

    @classmethod
    @contextmanager
    def started(cls, **variables: str) -> Iterator["QuickLauncher"]:
        """A launcher with a running fork server and a private Ray environment, to which `variables` are added."""
        with private_ray_environment() as environment:
            environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **variables}
            address = Path(environment["TMPDIR"], "fork.sock")
            log = address.with_suffix(".log")
            command = fork_server.server_command(str(address))
            with log.open("w") as stream, supervised(command, environment, stderr=stream) as server:
                while not address.exists():
                    if server.poll() is not None:
                        raise RuntimeError(f"Importing verl failed:\n{log.read_text()[-2000:]}")
                    time.sleep(0.1)
                yield cls(environment, str(address), server.pid)

    @contextmanager
    def main_ppo(self, overrides: Sequence[str], log: Path, **variables: str) -> Iterator["subprocess.Popen[str]"]:
        """Start one run, in the folder of `log`, to which its output is appended. Leaving ends all its processes."""
        command = [*self.python, "-m", "verl.trainer.main_ppo", *overrides, self.worker_override]
        with (
            log.open("a") as stream,
            supervised(
                command, {**self.environment, **variables}, stdout=stream, stderr=stream, cwd=log.parent
            ) as process,
        ):
            try:
                yield process
            finally:
                _end_session(self._server_id, spare_leader=True)  # the real workers are in the server's session
