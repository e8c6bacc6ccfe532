"""Checks an installation, a training command, its data and a bank, without a model."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.bank import PromptMemoryBank
from retain_grpo.core.rewards import RewardScale
from retain_grpo.data.keys import PromptIdentity
from retain_grpo.data.prompts import PromptTable
from retain_grpo.data.scorers import unscorable_sources
from retain_grpo.store.starting_bank import count_covered, open_bank
from retain_grpo.tables.training_data import is_chat, training_rows
from retain_grpo.training.config import seams
from retain_grpo.training.config.description import uses_builtin_scorer
from retain_grpo.training.config.options import PLUGIN_MODULE
from retain_grpo.util.errors import RetainError

if TYPE_CHECKING:
    from omegaconf import DictConfig

FORMAT = "retain-grpo-doctor"
VERSION = 1
_PACKAGES = ("retain-grpo", "verl", "torch", "transformers", "ray", "TransferQueue", "vllm", "numpy")


def examine(
    train_files: Sequence[Path], bank: Path | None, prompt_key: str | None = None, command: Sequence[str] = ()
) -> dict[str, Any]:
    """`warnings` are findings that training handles or that a setting resolves. `errors` would stop it."""
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "warnings": [], "errors": []}
    with redirect_stdout(sys.stderr):
        has_verl = _examine_installation(report)
        if command and not has_verl:
            raise RetainError("Checking a training command needs verl. Run this where you would train.")
        config = _examine_command(report, command) if command else None
    if config is not None:
        train_files = train_files or _files_of(report, config)
        prompt_key = prompt_key or config.data.prompt_key
    table = PromptTable(_prompts(report, train_files, prompt_key or "prompt"))
    if train_files:
        _examine_data(report, table, asks_verl=has_verl and (config is None or uses_builtin_scorer(config)))
    if bank is not None:
        _examine_bank(report, bank, table)
    return report


def _prompts(report: dict[str, Any], train_files: Sequence[Path], prompt_key: str) -> Iterator[PromptIdentity]:
    """The identity of each row. Prompts that verl's dataset would fail on are added to the report's errors."""
    not_chats = []
    for place, row, identity in training_rows(train_files, prompt_key):
        if not is_chat(row[prompt_key]):
            not_chats.append(place)
        yield identity
    if not_chats:
        report["errors"].append(
            f"Training needs chat messages, each with a role and content, in the column {prompt_key}. "
            f"{len(not_chats)} rows have something else, such as {not_chats[0]}. `retain-grpo convert` makes them."
        )


def _examine_installation(report: dict[str, Any]) -> bool:
    versions = report["versions"] = {"python": sys.version.split()[0], **dict.fromkeys(_PACKAGES)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    report["active"] = {"plugin": False, "overlay": False}
    try:
        verl = import_module("verl")
        versions["verl"] = verl.__version__
    except (ImportError, AttributeError) as error:  # without verl, a folder of that name still imports
        report["warnings"].append(f"verl cannot be imported ({error}). Training needs it; the offline tools do not.")
        return False
    report["active"]["plugin"] = PLUGIN_MODULE in sys.modules
    report["active"]["overlay"] = hasattr(import_module("verl.trainer"), "RETAIN_GRPO_OVERLAY")
    _examine_seams(report)
    if not any(report["active"].values()):
        report["errors"].append(
            "Neither the plugin nor the overlay is active, so verl does not know ema_grpo. From verl 0.9 on, unset "
            "VERL_USE_EXTERNAL_PLUGINS; on an older verl, copy the overlay in."
        )
    return True


def _examine_seams(report: dict[str, Any]) -> None:
    """A verl needs only one of its trainers. Those before 0.9 have no V1 trainer."""
    groups = {
        "memory": seams.MEMORY,
        "V1 trainer": seams.V1_TRAINER,
        "RayPPOTrainer": seams.RAY_TRAINER,
        "replay and skipping": seams.ACTOR_BATCH,
        "replay with images": seams.MEDIA,
    }
    if find_spec("verl.trainer.ppo.v1") is None:
        del groups["V1 trainer"]
    faults = {name: list(seams.faults(group)) for name, group in groups.items()}
    report["seams"] = {name: f"{len(group) - len(faults[name])} of {len(group)}" for name, group in groups.items()}
    can_train = not faults["memory"] and [] in (faults.get("V1 trainer"), faults["RayPPOTrainer"])
    report["warnings" if can_train else "errors"] += [fault for group in faults.values() for fault in group]
    if can_train and (untested := seams.untested_release()):
        report["warnings"].append(untested)


def _examine_command(report: dict[str, Any], command: Sequence[str]) -> "DictConfig | None":
    from retain_grpo.doctor.preview import preview

    run = preview(command)
    report["command"] = run.features
    report["warnings"] = list(dict.fromkeys([*report["warnings"], *run.warnings]))
    report["errors"] += run.refusals
    return run.config


def _files_of(report: dict[str, Any], config: "DictConfig") -> list[Path]:
    """The command's training files, if they can be read here as verl would read them."""
    named = config.data.train_files
    files = [Path(name).expanduser() for name in ([named] if isinstance(named, str) else named or ())]
    if absent := [file for file in files if not file.is_file()]:
        report["warnings"].append(f"The data was not checked: {absent[0]} is not a file on this machine.")
        return []
    if config.data.custom_cls.path:
        report["warnings"].append("The data was not checked, since data.custom_cls reads it in its own way.")
        return []
    return files


def _examine_data(report: dict[str, Any], table: PromptTable, asks_verl: bool) -> None:
    prompts: list[PromptIdentity] = list(table.prompts.values())
    by_index: dict[Any, int] = defaultdict(int)
    for prompt in prompts:
        by_index[prompt.index] += prompt.index is not None
    sources = Counter(prompt.data_source for prompt in prompts)
    data = report["data"] = {
        "rows": len(table.row_keys),
        "prompts": len(prompts),
        "missing_indices": sum(table.prompts[key].index is None for key in table.row_keys),
        "colliding_indices": sum(count > 1 for count in by_index.values()),
        "sources": dict(sources),
        "unscorable_sources": unscorable_sources(sources) if asks_verl else None,
        "reward_ranges": {source: RewardScale().range_of(source) for source in sources},
    }
    findings = {
        "{} rows repeat another row's prompt. They share one bank entry.": data["rows"] - data["prompts"],
        "{} rows have no extra_info.index. They are told apart by their content.": data["missing_indices"],
        "{} indices belong to more than one prompt. They are told apart by source and content.": data[
            "colliding_indices"
        ],
        "verl cannot score data_source {}. Set reward.custom_reward_function.path.": data["unscorable_sources"],
    }
    report["warnings"] += [message.format(found) for message, found in findings.items() if found]


def _examine_bank(report: dict[str, Any], path: Path, table: PromptTable) -> None:
    bank = open_bank(path, table, RewardScale()) if table.keys else PromptMemoryBank.load(path)
    report["bank"] = {"prompts": len(bank), "step": bank.step, "measured_with": bank.measured_with}
    if not table.keys:
        return
    covered = 0
    try:
        covered = count_covered(bank, table, path)
    except RetainError as error:
        report["errors"].append(str(error))
    report["bank"] |= {"covered": covered, "coverage": covered / len(table.keys)}
    if 0 < covered < len(table.keys):
        report["warnings"].append(
            f"The bank lacks {len(table.keys) - covered} training prompts. Pre-init will sample them."
        )
