"""Whether validation can show that protection holds. A launch and `doctor` both come through here.

It can for a source only on other prompts with that `data_source`, since anchors train on the protected ones.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from retain_grpo.core.memory import PromptMemory
from retain_grpo.data.keys import PREVIEW_CHARACTERS, PromptIdentity, is_transcript, question_digest, source_of
from retain_grpo.data.prompts import Dataset, PromptTable
from retain_grpo.store import history
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.log import logger

_NAMED_SOURCES = 10


class _Sign(NamedTuple):
    """Something by which a prompt may be known again, with what must be the same wherever it means one question."""

    mark: str
    owner: str


def warn_of_validation(
    config: DictConfig,
    validation: Dataset | None,
    data: RunData,
    memory: PromptMemory,
    earlier_run: Path | None,
) -> None:
    """Warn where validation holds protected prompts, and of the protected sources that it does not cover.

    `validation` is verl's dataset, or None if that is not at hand. `earlier_run` is the folder that the memory came
    from.
    """
    keys = list(map(str, memory.protected))
    of_prompts = {_source(key, data) for key in keys if not is_transcript(key)}
    of_chats = {
        *map(source_of, filter(is_transcript, keys)),
        *(chat.home.source for chat in data.chats.sample),
    } - of_prompts
    if not (of_prompts or of_chats):
        return
    if config.trainer.test_freq <= 0:
        cause = f"With trainer.test_freq={config.trainer.test_freq}, no validation runs in training, so none covers"
        _warn_of_uncovered(cause, of_prompts, of_chats, "Set trainer.test_freq, and have data.val_files hold")
        return
    if validation is None:
        logger.warning(
            "It was not checked whether data.val_files cover the protected sources: they cannot be read here."
        )
        return
    try:
        prompts = list(PromptTable.of_dataset(validation, config.data).prompts.values())
    except Exception as error:  # the dataset class may be the user's own, and verl may do well with what we cannot read
        logger.warning("It was not checked whether data.val_files cover the protected sources: %r", error)
        return

    repeated = _protected_among(prompts, keys, data, earlier_run)
    _warn_of_repeated(prompts, repeated)
    covered = {prompt.data_source for prompt in prompts if prompt.key not in repeated}
    _warn_of_uncovered("No validation covers", of_prompts - covered, of_chats - covered, "Add to data.val_files")


def _source(key: str, data: RunData) -> str:
    return data.prompts[key].data_source if key in data.prompts else source_of(key)


def _protected_among(
    prompts: list[PromptIdentity],
    protected: list[str],
    data: RunData,
    earlier_run: Path | None,
) -> set[str]:
    """The keys of those `prompts` that are protected, under whatever source, index or system prompt."""
    in_files = [data.prompts[key] for key in protected if key in data.prompts]
    earlier = {key for key in protected if key not in data.prompts and not is_transcript(key)}
    contents = {_content(key) for key in earlier} | {_content(each.key_with_media or each.key) for each in in_files}
    known = _telling(_Sign(each.question_digest, each.truth_digest) for each in in_files)
    if earlier and earlier_run:
        known |= _telling(_signs_in_history(earlier_run, earlier))
    for chat in data.chats.sample:
        known.update(question_digest(turn.text) for turn in chat.turns if turn.role == "user")

    known &= _telling(sign for prompt in prompts for sign in _signs_of(prompt))
    found = set()
    for prompt in prompts:
        is_a_copy = _content(prompt.key_with_media or prompt.key) in contents
        if is_a_copy or any(sign.mark in known for sign in _signs_of(prompt)):
            found.add(prompt.key)
    return found


def _content(key: str) -> str:
    """The digest of a prompt and its ground truth, which ends its key."""
    return key.rpartition("|")[2]


def _signs_of(prompt: PromptIdentity) -> Iterator[_Sign]:
    yield _Sign(prompt.question_digest, prompt.truth_digest)
    if len(prompt.preview) == PREVIEW_CHARACTERS and not prompt.has_media:
        yield _Sign(prompt.preview, prompt.question_digest)


def _signs_in_history(run_dir: Path, keys: Collection[str]) -> Iterator[_Sign]:
    """A history has only the end of a prompt's text. The question begins at one of its lines, or before them all."""
    path = run_dir / history.FOLDER / history.PROMPTS_FILE
    for row in history.prompt_rows(path) if path.exists() else ():
        if row["key"] in keys:
            owner = _content(row["key"])
            yield _Sign(row["text"], owner)
            lines = row["text"].split("\n")
            for first in range(len(lines)):
                yield _Sign(question_digest("\n".join(lines[first:])), owner)


def _telling(signs: Iterable[_Sign]) -> set[str]:
    """The marks that have one owner. A shared one is an instruction, and the question stands somewhere else."""
    owners = Counter(sign.mark for sign in set(signs))
    return {mark for mark, count in owners.items() if count == 1}


def _warn_of_repeated(prompts: list[PromptIdentity], repeated: Collection[str]) -> None:
    totals = Counter(prompt.data_source for prompt in prompts)
    counts = Counter(prompt.data_source for prompt in prompts if prompt.key in repeated)
    if counts:
        logger.warning(
            "Validation holds protected prompts themselves: %s. Anchors train on those, so their pass rate can stay "
            "up while the skill is lost. Take them out of data.val_files, or out of what is protected.",
            _listed([f"{count} of its {totals[source]} of {source!r}" for source, count in counts.most_common()]),
        )


def _warn_of_uncovered(cause: str, of_prompts: set[str], of_chats: set[str], remedy: str) -> None:
    """`cause` and `remedy` begin the two sentences of a warning. The sets hold sources."""
    kinds = (
        (of_prompts, "prompts", "other prompts with the same data_source."),
        (
            of_chats,
            "transcripts",
            "prompts of the same skill that a reward function can score, with the same data_source. Chats have no "
            "reward, so if there are none, read or judge a checkpoint's replies to other chats.",
        ),
    )
    for sources, kind, wanted in kinds:
        if sources:
            names = _listed(sorted(map(repr, sources)))
            logger.warning(
                f"{cause} the protected {kind} of {names}. Slip cannot show that they held. {remedy} {wanted}"
            )


def _listed(items: list[str]) -> str:
    more = len(items) - _NAMED_SOURCES
    return ", ".join(items[:_NAMED_SOURCES]) + (f" and {more} more" if more > 0 else "")
