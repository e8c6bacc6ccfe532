"""A lock between processes, which ends with its process however that ends."""

import os
import socket
from pathlib import Path

from filelock import FileLock, Timeout

from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger


class Lock:
    """Held from construction until `release`. A second process gets a RetainError that names the holder.

    filelock keeps it from passing to forked loader and grader workers, in which it would outlive us.
    """

    def __init__(self, path: Path, guarded: Path) -> None:
        """`path` is the lock's own file, and `guarded` is what the refusal names."""
        self._lock = FileLock(path, blocking=False, fallback_to_soft=False, thread_local=False, is_singleton=True)
        try:
            self._lock.acquire()
            path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except Timeout:
            holder = path.read_text() or "another process"
            raise RetainError(f"{guarded} is in use by {holder}. Wait for that to end, or write elsewhere.") from None
        except OSError as error:  # such as Lustre, mounted without `flock`
            logger.warning("Cannot lock %s (%s), so a second writer would not be refused.", guarded, error.strerror)

    @classmethod
    def of_file(cls, path: Path) -> "Lock":
        """Lock `path` through a hidden file beside it."""
        return cls(path.with_name(f".{path.name}.lock"), path)

    def release(self) -> None:
        if self._lock.is_locked:
            Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release(force=True)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
