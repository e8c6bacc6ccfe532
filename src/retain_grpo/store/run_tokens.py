"""The tokens of a live run's kept responses: they go to the run's pool, and are read from there when drawn."""

from collections.abc import Sequence
from pathlib import Path

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.store.catalogue import Catalogue
from retain_grpo.store.pool import Pool, link_out
from retain_grpo.store.segment import Digest, digests_of, name_held
from retain_grpo.util.log import logger
from retain_grpo.util.types import PromptKey

# Each save reads about this much of the store, in turn, so that damage is named even where no draw comes.
CHECKED_BYTES = 16 << 20
_NAMED_PROMPTS = 3


class RunTokens:
    """The disk of one run's `KeptResponses`. Get it with `of`, and hold the run's lock.

    Damage costs only the responses whose records are hit. Each is sought in the latest checkpoint, and otherwise leaves
    the store, with a warning. So it stops no run, and no later checkpoint depends on it.
    """

    def __init__(self, kept: KeptResponses, folder: Path) -> None:
        self.pool = Pool(folder)
        self.lost: set[PromptKey] = set()  # the prompts whose response damage has cost
        self._kept = kept
        self._copies: Sequence[Path] = []  # other folders that may have a record
        self._unchecked: list[PromptKey] = []

    @classmethod
    def of(cls, kept: KeptResponses, folder: Path) -> "RunTokens":
        """Make the pool in `folder` the disk of `kept`, unless it is already.

        Tokens that `kept` has elsewhere are linked or copied in, since that checkpoint may be deleted while we run.
        """
        earlier = kept.disk
        if isinstance(earlier, cls) and earlier.pool.folder == folder:
            return earlier
        tokens = cls(kept, folder)
        source = earlier.pool if isinstance(earlier, cls) else earlier
        if isinstance(source, Catalogue):
            tokens._copies = source.folders
            tokens.pool.link_in(source, tokens._missing())
            tokens._make_up_for_losses()
        kept.disk = tokens
        return tokens

    def read(self, digest: Digest) -> KeptResponse:
        """The arrays of a response. After a LostTokens, call `recover`."""
        return self.pool.read(digest)

    def write_out(self) -> None:
        """Move the tokens that the store holds in memory to the pool."""
        self.pool.add(name_held(self._kept))
        self._release()

    def share(self, folder: Path) -> None:
        """Fill the new `folder` of a checkpoint with the tokens of every kept response."""
        self._check_some()
        self.pool.refresh()
        while (paths := self.pool.gather(digests_of(self._kept), name_held(self._kept))) is None:
            self.recover()
        self._release()
        link_out(paths, folder)
        self._copies = [folder]

    def recover(self) -> None:
        """Leave the store with no response that is known to be unreadable, and the pool with no known damage."""
        self.pool.refresh()
        self.pool.repair()
        self._make_up_for_losses()

    def _release(self) -> None:
        for key in self._kept.held():
            self._kept.release(key)

    def _missing(self) -> set[Digest]:
        return self.pool.missing(entry.digest for entry in self._kept.entries() if entry.digest and not entry.held)

    def _make_up_for_losses(self) -> None:
        """Copy in the records that the pool lacks, and drop the responses of which there is no whole copy."""
        if not (missing := self._missing()):
            return
        copies = Catalogue(self._copies)
        listed = missing - copies.missing(missing)
        self.pool.write(copies.records(digest for digest in digests_of(self._kept) if digest in listed))
        missing = self._missing()
        lost = [key for key in self._kept if self._kept.entry(key).digest in missing and not self._kept.entry(key).held]
        for key in lost:
            self._kept.remove(key)
        self.lost.update(lost)
        if lost:
            logger.warning(
                "%d kept responses are dropped, since their tokens in %s are damaged or gone. Among them: %s. A "
                "training prompt keeps its next success, and one of protect_files is sampled again at the next launch.",
                len(lost),
                self.pool.folder,
                ", ".join(map(str, lost[:_NAMED_PROMPTS])),
            )

    def _check_some(self) -> None:
        """Read the next records in turn. The pool notes any damage."""
        self._unchecked = self._unchecked or list(self._kept)
        checked = 0
        while self._unchecked and checked < CHECKED_BYTES:
            key = self._unchecked.pop()
            if key in self._kept and (entry := self._kept.entry(key)).digest:
                self.pool.has_whole(entry.digest)
                checked += entry.shape.nbytes
