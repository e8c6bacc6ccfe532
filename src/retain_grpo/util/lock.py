"""A lock between processes, which ends with its process however that ends."""

import errno
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

# Every process that may meet a lease must use the same duration.
LEASE_SECONDS = 30
# On a busy machine, the kernel's lock can outlive a killed holder by an instant.
_GRACE_SECONDS = 2


class Lock:
    """Held from construction until `release`. A second process gets a RetainError that names the holder.

    It has two parts. The kernel's lock refuses soon, but NFS with `nolock` or `local_lock` grants it on every node.
    The lease is a file that the holder keeps touching, which all nodes can see. filelock keeps both from passing to
    forked loader and grader workers, in which they would outlive us.

    A holder that stays quiet for a whole lease, as a suspended one does, can be replaced. So `check` before writing.
    """

    def __init__(self, path: Path, guarded: Path, frees_space: bool = False) -> None:
        """`path` is the lock's own file, and `guarded` is what the refusal names.

        A holder that only `frees_space` goes without the lease if nobody has it and the disk has no room for it.
        """
        self._lock = FileLock(path, fallback_to_soft=False, thread_local=False, is_singleton=True)
        self._lease = SoftFileLease(
            path.with_suffix(".lease"), lease_duration=LEASE_SECONDS, thread_local=False, is_singleton=True
        )
        self._guarded = guarded
        try:
            self._acquire(guarded, frees_space)
        except Timeout:
            self.release()
            message = f"{guarded} is in use by {self._holder()}. Wait for that to end, or write elsewhere."
            raise RetainError(message) from None
        self._claim = self._read_claim()

    @classmethod
    def of_file(cls, path: Path) -> "Lock":
        """Lock `path` through a hidden file beside it."""
        return cls(path.with_name(f".{path.name}.lock"), path)

    def check(self) -> None:
        """Raise RetainError if the lease is no longer ours, or is no longer being renewed."""
        # filelock's own thread takes two renewals to notice, and a holder that has just woken would write by then.
        if self._lease.is_locked and (self._lease.compromise or self._read_claim() != self._claim):
            raise RetainError(
                f"This process has lost its lock on {self._guarded}, so it writes nothing more there. Another process "
                f"may take over after {LEASE_SECONDS} seconds in which this one was suspended or could not reach the "
                f"disk, or once {self._lease.lock_file} is deleted. What was saved is whole. If no other process is "
                "at work there, run the same command again to go on from it."
            )

    def release(self) -> None:
        self._lease.release(force=True)
        if self._lock.is_locked:
            Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release(force=True)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire(self, guarded: Path, frees_space: bool) -> None:
        try:
            self._lock.acquire(timeout=_GRACE_SECONDS)
        except Timeout:
            raise
        except OSError as error:  # such as Lustre, mounted without `flock`
            logger.debug("Cannot lock %s (%s), so the lease alone guards it.", guarded, error.strerror)
        try:
            self._take_lease(guarded)
        except OSError as error:
            if not frees_space or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                self.release()
                raise
            logger.debug("There is no room for a lease on %s, so the kernel's lock alone guards it.", guarded)

    def _take_lease(self, guarded: Path) -> None:
        with suppress(Timeout):
            self._lease.acquire(blocking=False)
            return
        logger.info("%s was in use by %s. Waiting to see whether that has ended.", guarded, self._holder())
        touched = self._lease_touched()
        try:
            self._lease.acquire(timeout=1.5 * LEASE_SECONDS)
        except Timeout:
            if self._lease_touched() != touched:
                raise
            # Nobody renews it. filelock takes over no lease that a kill left empty, and none on a full disk.
            Path(self._lease.lock_file).unlink(missing_ok=True)
            self._lease.acquire(blocking=False)

    def _lease_touched(self) -> int | None:
        with suppress(FileNotFoundError):
            return Path(self._lease.lock_file).stat().st_mtime_ns
        return None

    def _read_claim(self) -> bytes | None:
        """The lease's text, which is new each time that it is taken."""
        with suppress(FileNotFoundError):
            return Path(self._lease.lock_file).read_bytes()
        return None

    def _holder(self) -> str:
        owner = self._lease.owner
        return "another process" if owner is None else f"process {owner.pid} on {owner.hostname}"
