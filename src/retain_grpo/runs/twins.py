"""Joins dumps to a history, which know the same prompts under different keys, by the prompts' texts."""

from collections import Counter
from collections.abc import Iterable

from retain_grpo.data.keys import PREVIEW_CHARACTERS
from retain_grpo.runs.matching import TextIndex
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE, PromptSet, Response


def borrow_responses(recorded: PromptSet, dumped: PromptSet) -> None:
    """Let a history's prompts show the whole texts, gold answers and responses of the same run's dumps."""
    twins = _twins(recorded, recorded.prompts.index, dumped, dumped.prompts.index)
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
    unnamed = table.index[table.key == table.own_key]
    if unnamed.empty:
        return
    twins = _twins(recorded, recorded.prompts.index, dumped, unnamed)
    for column in ("key", "source"):
        table.loc[list(twins.values()), column] = recorded.prompts.loc[list(twins), column].to_numpy()


def mark_protected(held_out: PromptSet, recorded: PromptSet) -> None:
    """Mark the prompts of validation or `eval` that the run protects: by their keys from the data, or else by text."""
    protected = recorded.prompts[recorded.prompts.protected]
    if protected.empty:
        return
    table = held_out.prompts
    table["protected_as"] = table.key.astype(object).where(table.key.isin(protected.key), None)
    unnamed = table.index[~table.key.isin(recorded.prompts.key)]
    for prompt, twin in _twins(recorded, protected.index, held_out, unnamed).items():
        # A held-out prompt may merely hold a protected one, as 13+4= holds 3+4=.
        if _same_lines(recorded.text_of(prompt), held_out.text_of(twin)):
            table.at[twin, "protected_as"] = protected.key[prompt]
            if table.source[twin] == UNKNOWN_SOURCE:
                table.at[twin, "source"] = protected.source[prompt]
    table["protected"] = table.protected_as.notna()


def _twins(recorded: PromptSet, among: Iterable[int], dumped: PromptSet, sought: Iterable[int]) -> dict[int, int]:
    """From each recorded prompt `among` these to the `sought` dumped prompt that holds its text, if just one does."""
    copies = Counter(map(recorded.text_of, recorded.prompts.index))
    prompt_of = {recorded.text_of(prompt): prompt for prompt in among}
    index = TextIndex(prompt_of)
    twins: dict[int, int | None] = {}
    for twin in sought:
        if (found := index.find(dumped.text_of(twin))) and copies[found[0]] == 1:
            prompt = prompt_of[found[0]]
            twins[prompt] = None if prompt in twins else twin
    return {prompt: twin for prompt, twin in twins.items() if twin is not None}


def _same_lines(text: str, rendered: str) -> bool:
    """Whether each line of a history's text is a whole line of `rendered`. One that is long enough to be cut passes."""
    lines = set(map(str.strip, rendered.splitlines()))
    return len(text) == PREVIEW_CHARACTERS or all(line.strip() in lines for line in text.splitlines() if line.strip())
