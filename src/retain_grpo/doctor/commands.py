"""Finds the training commands in what a user pasted. Nothing in them is run."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from retain_grpo.util.errors import RetainError

_MAIN_PPO = re.compile(r"(\S*/)?verl[./]trainer[./]main_ppo(\.py)?\b")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=.*", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"\d?[|&;>]")


@dataclass(frozen=True)
class Command:
    """One launch of verl.trainer.main_ppo."""

    variables: dict[str, str]  # of the environment, set ahead of the program
    arguments: list[str]  # Hydra's flags and overrides


def read_commands(given: Sequence[str]) -> list[Command]:
    """The commands in `given`: the words of one command, or one string that holds a command or several."""
    if len(given) > 1:
        return [_command_of(list(given))]
    texts = [""]
    for line in given[0].replace("\r\n", "\n").replace("\\\n", "").splitlines():
        if _MAIN_PPO.search(line) and _MAIN_PPO.search(texts[-1]):
            texts.append("")
        texts[-1] += f"{line}\n"
    try:
        split = [shlex.split(text) for text in texts]
    except ValueError as error:
        raise RetainError(f"Cannot split the command into words: {error}.") from None
    return [_command_of(words) for words in split]


def _command_of(words: list[str]) -> Command:
    starts = [place for place, word in enumerate(words) if _MAIN_PPO.fullmatch(word)]
    if not starts:
        raise RetainError(_why_not_checked(words))
    if len(starts) > 1:
        raise RetainError('Give several commands as one quoted string, each on its own line: doctor -- "$(...)".')
    start = starts[0]
    variables = dict(word.split("=", 1) for word in words[:start] if _VARIABLE.fullmatch(word))
    arguments = takewhile(lambda word: not _SHELL_OPERATOR.match(word), words[start + 1 :])
    return Command(variables, list(arguments))


def _why_not_checked(words: list[str]) -> str:
    """The message for a command that runs another program than main_ppo."""
    modules = [words[place + 1] for place, word in enumerate(words[:-1]) if word == "-m"]
    programs = modules or [word for word in words if word.endswith(".py") and "=" not in word]
    if not programs:
        return (
            "The command does not name verl.trainer.main_ppo. To check a script, make a copy, and there put "
            "`retain-grpo doctor --` at the start of each command that launches main_ppo, ahead of any ray job submit "
            "or srun. Running the copy then checks those commands and starts none. Its other lines still run, so "
            "take out any that should not, such as a tee to your log."
        )
    return (
        f"{programs[-1]} is a recipe's own entry point, and doctor checks only verl.trainer.main_ppo. Run that in its "
        "place if it can do the job, as it can DAPO's: see scripts/dapo_anchor_example.sh. Otherwise the recipe's "
        "config must build on verl's ppo_trainer, and a trainer class of its own needs "
        "retain_grpo.training.dispatch.RetainTrainerMixin as its first base. Its launch then checks itself."
    )
