"""Examines training files and a bank file. This needs neither a command nor verl."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.rewards import RewardScale
from retain_grpo.data.prompts import PromptTable
from retain_grpo.data.scorers import unscorable_message, unscorable_sources
from retain_grpo.doctor.findings import Findings
from retain_grpo.store import bank_file
from retain_grpo.store.starting_bank import count_covered, open_bank
from retain_grpo.tables.training_data import training_rows


def examine_files(
    findings: Findings, train_files: Sequence[Path], prompt_key: str, bank: Path | None, has_verl: bool
) -> None:
    """Add the sections `data` and `bank`, for files that come with no command."""
    table = PromptTable(prompt for _, _, prompt in training_rows(train_files, prompt_key, like_verl=True))
    if train_files:
        data = findings.sections["data"] = summarise_data(table, RewardScale(), asks_verl=has_verl)
        findings.warnings += table.oddities()
        if data["unscorable_sources"]:  # no error, since a command may yet name a reward function
            findings.warnings.append(unscorable_message(data["unscorable_sources"]))
        with findings.listening():
            table.check_chats()
    if bank is not None:
        examine_bank(findings, bank, table, RewardScale())


def summarise_data(table: PromptTable, scale: RewardScale, asks_verl: bool) -> dict[str, Any]:
    """The section `data`. `asks_verl` says whether to ask verl's scorer which sources it knows."""
    sources = Counter(prompt.data_source for prompt in table.prompts.values())
    return {
        "rows": len(table.row_keys),
        "prompts": len(table.keys),
        "missing_indices": table.missing_indices,
        "colliding_indices": table.colliding_indices,
        "sources": dict(sources),
        "unscorable_sources": unscorable_sources(sources) if asks_verl else None,
        "reward_ranges": {source: scale.range_of(source) for source in sources},
    }


def examine_bank(findings: Findings, path: Path, table: PromptTable, scale: RewardScale) -> PromptMemoryBank:
    """Add the section `bank`, with its coverage of `table` if that has rows. Returns the bank."""
    bank = open_bank(path, table, scale) if table.keys else bank_file.read(path)
    section = findings.sections["bank"] = {"prompts": len(bank), "step": bank.step, "measured_with": bank.measured_with}
    if not table.keys:
        return bank
    covered = 0
    with findings.listening():
        covered = count_covered(bank, table, path)
    section |= {"covered": covered, "coverage": covered / len(table.keys)}
    if 0 < covered < len(table.keys):
        lacking = len(table.keys) - covered
        findings.warnings.append(f"The bank lacks {lacking} training prompts. Pre-init, if it is on, will sample them.")
    return bank
