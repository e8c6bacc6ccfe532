"""Turns the texts that a trainer logged into the run's prompts: rows of the data where it has them, and each once."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from retain_grpo.runs.data_files import DataFiles, Found
from retain_grpo.runs.dates import without_days_date
from retain_grpo.runs.dumps import MOSTLY_POOLED
from retain_grpo.runs.prompt_set import TRAINING, VALIDATION, Log, PromptSet

_NAMED_SOURCES = 3


class Logged(NamedTuple):
    """A log's prompts, and what a reader should know about how they were told apart."""

    prompts: PromptSet
    notes: list[str]


def identify_prompts(logs: Mapping[str, Log], data: DataFiles) -> dict[str, Logged]:
    """The prompts of each of one run's logs, with the keys and sources of their rows in the data."""
    if data.texts and logs:
        found = data.match(list(logs.values()))
    else:
        found = [[Found()] * len(log.prompts.prompts) for log in logs.values()]
    logged = {kind: _identify(log, rows, data) for (kind, log), rows in zip(logs.items(), found, strict=True)}
    if TRAINING in logged and VALIDATION in logged:  # an export must not take a validation file's row for a copy
        held_out = set(logged[VALIDATION].prompts.prompts.key)
        table = logged[TRAINING].prompts.prompts
        table["copies"] = [tuple(key for key in copies if key not in held_out) for copies in table.copies]
    return logged


def _identify(log: Log, found: list[Found], data: DataFiles) -> Logged:
    prompts = _with_rows(log, found, data) if data.texts else log.prompts
    undated = None if all(each.keys for each in found) else without_days_date(log.prompts)
    names: list[Hashable] = prompts.prompts.key.tolist()
    notes = []
    if undated:
        names = [key if each.keys else name for each, key, name in zip(found, names, undated, strict=True)]
        if len(set(names)) < len(names):
            notes.append(f"The {prompts.name} prompts hold the day's date. Those that differ only in it count as one.")
    prompts = prompts.merged(names)
    if data.texts:
        firsts = pd.Series(names, dtype=object).drop_duplicates().index
        notes += _notes_on_rows(prompts, [found[first] for first in firsts], data)
    if prompts.name == TRAINING:
        notes += _settle_pooling(prompts, data)
    return Logged(prompts, notes)


def _with_rows(log: Log, found: list[Found], data: DataFiles) -> PromptSet:
    """The log's prompts, each with its row's key, source and gold answer, and its text if the log has only a number.

    Of several rows, that is the one of the source that the log names, or else of the likeliest file.
    """
    own = log.prompts
    likelihood = _likelihood_of_files(found, data)
    keys = own.prompts.key.tolist()
    copies = own.prompts.copies.tolist()
    pooled = own.prompts.pooled.tolist()
    for prompt, (each, source) in enumerate(zip(found, own.prompts.source, strict=True)):
        if each.keys:
            ranks = {key: (data.sources[key] == source, likelihood[data.files[key]]) for key in each.keys}
            keys[prompt] = best = max(ranks, key=ranks.__getitem__)
            least = min(0, ranks[best][1])
            copies[prompt] = [key for key, (_, of_file) in ranks.items() if of_file >= least]
            pooled[prompt] = best in data.pooled and each.keys == data.alike[best]  # unless a number tells which
    taken = set(keys)
    copies = [tuple(key for key in rows if key not in taken) for rows in copies]
    table = own.prompts.assign(key=keys, copies=copies, pooled=pooled)
    table["source"] = table.key.map(data.sources).fillna(table.source)
    prompts = replace(own, prompts=table, gold_of=lambda prompt: data.golds.get(keys[prompt]) or own.gold_of(prompt))
    if log.row_of(0).get("index") is not None:
        prompts.text_of = lambda prompt: data.texts.get(keys[prompt]) or own.text_of(prompt)
    return prompts


def _likelihood_of_files(found: list[Found], data: DataFiles) -> Counter[Path]:
    """Whether a log's prompts come from each file, going by the rows that no other file repeats.

    It is 1 if the log has one of those, -1 if it has none, and 0 if the file has none.
    """
    logged = {key for each in found for key in each.keys}
    likelihood: Counter[Path] = Counter()
    for first, alike in data.alike.items():
        files = {data.files[key] for key in alike} if first == alike[0] else ()
        if len(files) == 1 and likelihood[data.files[first]] != 1:
            likelihood[data.files[first]] = -1 if logged.isdisjoint(alike) else 1
    return likelihood


def _notes_on_rows(prompts: PromptSet, found: list[Found], data: DataFiles) -> list[str]:
    kind = prompts.name
    notes = []
    if missing := sum(not (each.keys or each.doubt) for each in found):
        notes.append(f"{missing:,} of {len(found):,} {kind} prompts are in none of the --data files.")
    for doubt, count in Counter(each.doubt for each in found if each.doubt).items():
        notes.append(f"{count:,} of {len(found):,} {kind} prompts {doubt}. They are in doubt, and count as unmatched.")

    shared: Counter[str] = Counter()
    counted = set(prompts.prompts.key)
    for each, source in zip(found, prompts.prompts.source, strict=True):
        if others := sorted({data.sources[key] for key in each.keys if key not in counted} - {source}):
            shared[f"under {source!r} and not {' or '.join(map(repr, others))}"] += 1
    if shared:
        cases = [f"{count:,} {where}" for where, count in shared.most_common(_NAMED_SOURCES)]
        notes.append(
            f"{shared.total():,} {kind} prompts are in several sources of --data, which a log cannot tell apart. "
            f"Each is counted once: {', '.join(cases)}{', and so on' if len(shared) > _NAMED_SOURCES else ''}."
        )
    return notes


def _settle_pooling(prompts: PromptSet, data: DataFiles) -> list[str]:
    """Lift the log's doubt about pooling where the data shows mere copies. Returns notes on what is still pooled."""
    table = prompts.prompts
    is_known = table.key.isin(data.texts)
    if prompts.doubt == MOSTLY_POOLED:
        if not is_known.any() or table.pooled.to_numpy()[prompts.visits.prompt].mean() > 0.5:
            return []
        prompts.doubt = None
    notes = []
    if pictures := int((table.pooled & is_known).sum()):
        notes.append(
            f"{pictures:,} training prompts each stand for several rows that differ only in an image or other media, "
            "so their results are pooled. Train with +preset=watch to tell them apart."
        )
    if repeated := int((table.pooled & ~is_known).sum()):
        notes.append(
            f"{repeated:,} training prompts had several groups in one step, which are pooled. They are copies of one "
            "row, or differ in something that the log lacks, such as an image. Their rows in --data would show which, "
            "and a run with +preset=watch tells them apart."
        )
    return notes
