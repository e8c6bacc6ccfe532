"""Reads every chat of a run's files, and holds on to as many as the run is to protect."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from retain_grpo.chats.reader import Chat, Home, read_chats
from retain_grpo.util.console import printable
from retain_grpo.util.errors import RetainError

_NAMED_FIELDS = 20


@dataclass(frozen=True)
class Chats:
    """What some files hold. Copies of a chat count once."""

    homes: dict[str, Home] = field(default_factory=dict)  # of every chat, by its digest
    sample: list[Chat] = field(default_factory=list)  # those to protect, in the files' order
    unwanted: int = 0  # the rows whose replies are all marked as unwanted
    unread: list[str] = field(default_factory=list)  # as in `Chat`, of all rows
    marked: set[str] = field(default_factory=set)  # the `unmarked_digest` of each chat that has an unwanted reply

    def summary(self, limit_name: str) -> str:
        """The counts in a few sentences. `limit_name` is the setting that bounds the sample."""
        sentences = [f"The files hold {len(self.homes):,} chats."]
        if self.unwanted:
            sentences.append(f"{self.unwanted:,} more are left out, since their replies are marked as unwanted.")
        if len(self.sample) < len(self.homes):
            sentences.append(
                f"A fixed sample of {len(self.sample):,} is taken, in equal parts from each source. For more, raise "
                f"{limit_name}."
            )
        return " ".join(sentences)

    def warnings(self) -> Iterator[str]:
        """Names the fields that were not understood, if there are any."""
        if self.unread:
            names = ", ".join(self.unread[:_NAMED_FIELDS]) + ", and more" * (len(self.unread) > _NAMED_FIELDS)
            yield (
                f"The chats have fields that are not understood: {printable(names)}. If one of them is a part of the "
                "chat, move it into the messages. If it says which replies are good, filter the file by it."
            )


def sample_chats(paths: Sequence[str], limit: int | None) -> Chats:
    """Check every row of the files, and choose at most `limit` chats. Raises RetainError if any row is bad.

    The choice depends on the chats' content alone, so a resume makes the same one, whatever the order of the rows.
    """
    homes: dict[str, Home] = {}
    distinct_homes: dict[Home, Home] = {}  # so that a large file's rows share one record
    sample: list[Chat] = []
    unwanted = 0
    marked = set()
    unread: dict[str, None] = {}
    for chat in read_chats(paths):
        unread.update(dict.fromkeys(chat.unread))
        if chat.unmarked_digest != chat.digest:
            marked.add(chat.unmarked_digest)
        if not chat.turns:
            unwanted += 1
        elif chat.digest not in homes:
            homes[chat.digest] = distinct_homes.setdefault(chat.home, chat.home)
            sample.append(chat)
            if limit is not None and len(sample) >= 2 * limit:  # so that memory does not grow with the files
                sample = _choose(sample, limit)
    if unwanted and not homes:
        raise RetainError(f"the replies of all {unwanted} chats are marked as unwanted, so none can be protected.")
    return Chats(homes, sample if limit is None else _choose(sample, limit), unwanted, list(unread), marked)


def _choose(chats: list[Chat], limit: int) -> list[Chat]:
    """Those with the lowest digests, for which the sources take turns. They stay in their order."""
    taken: Counter[str] = Counter()
    turns = []
    for chat in sorted(chats, key=lambda chat: chat.digest):
        turns.append((taken[chat.home.source], chat.digest))
        taken[chat.home.source] += 1
    chosen = {digest for _, digest in sorted(turns)[:limit]}
    return [chat for chat in chats if chat.digest in chosen]
