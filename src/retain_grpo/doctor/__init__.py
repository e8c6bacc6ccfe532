"""Checks an installation, training commands, their data and a bank, without a model."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from retain_grpo.doctor.commands import Command, read_commands
from retain_grpo.doctor.files import examine_files
from retain_grpo.doctor.findings import Findings
from retain_grpo.doctor.installation import examine_installation
from retain_grpo.runs.dumps import Judging
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.runs.table_columns import TableColumns
from retain_grpo.util.errors import RetainError

FORMAT = "retain-grpo-doctor"
VERSION = 2


def examine(
    train_files: Sequence[Path],
    bank: Path | None,
    prompt_key: str | None = None,
    command: Sequence[str] = (),
    run: Path | None = None,
    columns: TableColumns | None = None,
    judging: Judging | None = None,
) -> dict[str, Any]:
    """The report that `doctor --json` prints: its sections, and the lists `notes`, `warnings` and `errors`.

    `command` is the words of a main_ppo command, or one string of one command or several. The sections of several
    are listed under `commands`. `train_files` and `prompt_key` take the place of a command's own. `run` is the
    folder or table of an earlier run, whose record the section `options` rests on. `columns` names a table's.
    `judging` tells its right rollouts, in place of the command's own rule.
    """
    if run is not None and not command:
        raise RetainError("--run serves to choose options for a command. Give that after `--`.")
    if run is None and columns and columns.named():
        raise RetainError(f"There is no table for {', '.join(columns.named())}. Give one as --run.")
    if run is None and judging:
        raise RetainError("The flags for success judge the rollouts of an earlier run. Give one as --run.")
    earlier = None if run is None else RunFiles.find(run, columns=columns)
    commands = read_commands(command) if command else []
    overall = Findings()
    of_commands: list[Findings] = []
    # verl and its dependencies print warnings and progress bars as they load.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        has_verl = examine_installation(overall)
        is_sound = not (overall.warnings or overall.errors)
        if commands and has_verl:
            of_commands = _examine_commands(commands, train_files, prompt_key, bank, earlier, judging)
        else:
            examine_files(overall, train_files, prompt_key or "prompt", bank, has_verl)

    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "installation_is_sound": is_sound}
    report |= overall.sections
    several = len(of_commands) > 1
    if several:
        report["commands"] = [found.sections for found in of_commands]
    elif of_commands:
        report |= of_commands[0].sections
    for kind in ("notes", "warnings", "errors"):
        messages = getattr(overall, kind)
        for number, found in enumerate(of_commands, start=1):
            messages += [f"command {number}: {each}" if several else each for each in getattr(found, kind)]
        report[kind] = list(dict.fromkeys(messages))
    return report


def _examine_commands(
    commands: list[Command],
    train_files: Sequence[Path],
    prompt_key: str | None,
    bank: Path | None,
    earlier: RunFiles | None,
    judging: Judging | None,
) -> list[Findings]:
    # These import verl.
    from retain_grpo.doctor.choices import add_choices
    from retain_grpo.doctor.dry_run import dry_run
    from retain_grpo.doctor.preview import as_launched, preview

    results: list[Findings] = []
    earlier_runs: list[Path] = []
    for command in commands:
        found = preview(command)
        results.append(found)
        with as_launched(command, found):
            if found.config is not None:
                data = found.config.data
                data.train_files = list(map(str, train_files)) or data.train_files
                data.prompt_key = prompt_key or data.prompt_key
                dry_run(found, bank, earlier_runs)
                earlier_runs.append(Path(found.config.trainer.default_local_dir).absolute())
            if earlier is not None:
                add_choices(found, command, earlier, judging)
    return results
