"""Joins sets of prompts that know the same prompts under different keys: a log to a history, and a run to another."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeVar

from retain_grpo.data.keys import PREVIEW_CHARACTERS, is_transcript, question_digest
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.matching import Chat, Matcher
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE, PromptSet, Response

Mark = TypeVar("Mark")
Owner = TypeVar("Owner")


def borrow_responses(recorded: PromptSet, dumped: PromptSet, data: DataFiles) -> None:
    """Let a history's prompts show the whole texts, gold answers and responses of the same run's dumps."""
    by_key = {}
    for twin, key in dumped.prompts.key[~dumped.prompts.pooled].items():
        by_key.update(dict.fromkeys(data.alike.get(key, ()), twin))
    twins = {prompt: by_key[key] for prompt, key in recorded.prompts.key.items() if key in by_key}
    if not dumped.prompts.key.isin(data.texts).all():
        for prompt, twin in _twins(recorded, recorded.prompts.index, dumped).items():
            # What the data could not match for sure, a history's shorter text cannot.
            if recorded.prompts.key[prompt] not in data.texts and dumped.prompts.key[twin] not in data.texts:
                twins[prompt] = twin
    own_text = recorded.text_of
    own_gold = recorded.gold_of

    def find_response(prompt: int, start: int, end: int, right: bool) -> Response | None:
        if prompt not in twins or dumped.find_response is None:
            return None
        return dumped.find_response(twins[prompt], start, end, right)

    recorded.text_of = lambda prompt: dumped.text_of(twins[prompt]) if prompt in twins else own_text(prompt)
    recorded.gold_of = lambda prompt: dumped.gold_of(twins[prompt]) if prompt in twins else own_gold(prompt)
    recorded.find_response = find_response


def borrow_keys(dumped: PromptSet, recorded: PromptSet) -> None:
    """Give dumped prompts that have no key from the data those of another run's history, so that the runs compare."""
    table = dumped.prompts
    unnamed = set(table.index[table.key == table.own_key])
    if not unnamed:
        return
    free = set(recorded.prompts.index[~recorded.prompts.key.isin(table.key)])
    twins = _twins(recorded, recorded.prompts.index, dumped)
    twins = {prompt: twin for prompt, twin in twins.items() if twin in unnamed and prompt in free}
    for column in ("key", "source"):
        table.loc[list(twins.values()), column] = recorded.prompts.loc[list(twins), column].to_numpy()


def borrow_keys_of_questions(prompts: PromptSet, other: PromptSet, data: DataFiles) -> int:
    """Give prompts the keys of another run's that ask the same under another system prompt. Returns how many."""
    table = prompts.prompts
    own = _sole((data.questions.get(key), key) for key in table.key[~table.protected])
    theirs = _sole((data.questions.get(key), key) for key in other.prompts.key)
    keys = {}
    for question in own.keys() & theirs.keys():
        if data.texts[own[question]] != data.texts[theirs[question]]:
            keys[own[question]] = theirs[question]
    table["copies"] = [
        (key, *copies) if key in keys else copies for key, copies in zip(table.key, table.copies, strict=True)
    ]
    table["key"] = [keys.get(key, key) for key in table.key]
    return len(keys)


def mark_protected(held_out: PromptSet, recorded: PromptSet, data: DataFiles) -> None:
    """Mark the prompts of validation or `eval` that the run protects: by their keys, their questions or their texts."""
    protected = recorded.prompts[recorded.prompts.protected]
    if protected.empty:
        return
    table = held_out.prompts
    table["protected_as"] = table.key.astype(object).where(table.key.isin(protected.key), None)
    unnamed = set(table.index[~table.key.isin(recorded.prompts.key)])
    twins = _same_questions(recorded, protected.index, held_out, data)
    twins |= {twin: prompt for prompt, twin in _twins(recorded, protected.index, held_out).items()}
    for twin, prompt in twins.items():
        if twin in unnamed:
            table.at[twin, "protected_as"] = protected.key[prompt]
            if table.source[twin] == UNKNOWN_SOURCE:
                table.at[twin, "source"] = protected.source[prompt]
    table["protected"] = table.protected_as.notna()


def _twins(recorded: PromptSet, among: Iterable[int], logged: PromptSet) -> dict[int, int]:
    """From each recorded prompt `among` these to the logged one with its text, where neither could be another."""
    chats = {}
    for prompt, key in recorded.prompts.key.items():
        if not is_transcript(key):
            text = recorded.text_of(prompt)
            chats[prompt] = Chat((text,), joined=True, cut=len(text) == PREVIEW_CHARACTERS)
    matcher = Matcher(list(dict.fromkeys(chats[prompt] for prompt in among if prompt in chats)))
    for twin in logged.prompts.index:
        matcher.add(logged.text_of(twin))
    twin_of = _sole((match and match.chat, twin) for twin, match in enumerate(matcher.matches()))
    prompt_of = _sole((chat, prompt) for prompt, chat in chats.items())
    return {prompt_of[chat]: twin for chat, twin in twin_of.items() if chat in prompt_of}


def _same_questions(recorded: PromptSet, among: Iterable[int], held_out: PromptSet, data: DataFiles) -> dict[int, int]:
    """From each held-out row of the data to the recorded prompt `among` these that asks the same, as the launch does.

    A history does not show where a system prompt ends, so a question that the data lacks may begin at any line.
    """
    signs: list[tuple[object, int]] = []
    for prompt in among:
        key = recorded.prompts.key[prompt]
        if key in data.questions:
            signs.append((data.questions[key], prompt))
        elif not is_transcript(key):
            lines = recorded.text_of(prompt).split("\n")
            signs += [(question_digest("\n".join(lines[first:])), prompt) for first in range(len(lines))]
    owners = _sole(signs)
    questions = {twin: data.questions[key] for twin, key in held_out.prompts.key.items() if key in data.questions}
    uses = Counter(question.asked for question in questions.values())
    twins = {}
    for twin, question in questions.items():
        owner = owners.get(question, owners.get(question.asked))
        if owner is not None and uses[question.asked] == 1:  # or else it is an instruction, and not the question
            twins[twin] = owner
    return twins


def _sole(pairs: Iterable[tuple[Mark | None, Owner]]) -> dict[Mark, Owner]:
    """From each mark to its owner, where it has just one."""
    owners = defaultdict(set)
    for mark, owner in pairs:
        if mark is not None:
            owners[mark].add(owner)
    return {mark: found.pop() for mark, found in owners.items() if len(found) == 1}
