"""Starts Ray's workers by forking one process that has imported verl, instead of importing it in each (Linux only).

A run has ten workers, and each import takes seconds. Ray runs this file as its `py_executable`, with the standard
library alone; that client stands in for the worker until it exits.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from importlib import import_module

_PRELOADED = (
    "verl.trainer.ppo.v1",
    "transformers.models.llama.modeling_llama",
    "retain_grpo.cpu.rollout",
    "retain_grpo.cpu.agent_manager",
)


def server_command(address: str) -> list[str]:
    """The command that starts the server on the Unix socket at `address`."""
    return [sys.executable, "-m", __name__, "serve", address]


def launcher(address: str) -> list[str]:
    """A command that stands in for `python`: the server at `address` runs what follows, a script or `-m module`."""
    return [sys.executable, "-I", "-S", __file__, "run", address]


def _serve(address: str) -> None:
    for module in _PRELOADED:
        import_module(module)
    gc.freeze()  # verl collects garbage several times a step, and would walk all these modules each time
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                listener.close()
                _become_worker(connection)
            connection.close()


def _become_worker(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    arguments, environment, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)

    def end_with_client() -> None:
        connection.recv(1)
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    threading.Thread(target=end_with_client, daemon=True).start()
    status = 1
    try:
        sys.argv = arguments[1:] if arguments[0] == "-m" else arguments
        if arguments[0] == "-m":
            runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]  # what `python -m` calls
        else:
            runpy.run_path(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as exit_:
        status = 0 if exit_.code in (0, None) else 1
        if isinstance(exit_.code, str):
            print(exit_.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        import_module("atexit")._run_exitfuncs()
        sys.stdout.flush()
        connection.sendall(bytes([status]))
        os._exit(status)


def _run(address: str, arguments: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        deadline = time.monotonic() + 300
        while connection.connect_ex(address):
            if time.monotonic() > deadline:
                sys.exit(f"No fork server answered at {address}.")
            time.sleep(0.1)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        sys.exit((connection.recv(1) or b"\1")[0])


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(sys.argv[2])
    else:
        _run(sys.argv[2], sys.argv[3:])
