"""The entry point, and the one place where a user's mistake becomes a message and an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from retain_grpo import RetainError, __version__
from retain_grpo.cli.help import help_for
from retain_grpo.util.console import printable, tell

# The modules of this package that define commands. Each has `add_to(commands)`.
_MODULES = ("demo", "doctor", "precompute", "eval", "report", "import", "transcripts", "kept", "bank")


class Parser(argparse.ArgumentParser):
    """A parser whose flags take both spellings: --model_dir and --model-dir."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        dashed = [name.replace("_", "-") for name in names if name.startswith("--") and "_" in name]
        return super().add_argument(*names, *dashed, **options)

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _ParserWithExamples(Parser):
    def format_help(self) -> str:
        self.description, self.epilog = help_for(self.prog, self.description)
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()


def _exit_on_signal(number: int, _frame: Any) -> None:
    raise SystemExit(128 + number)  # so that clean-up code runs, as it does after Ctrl-C


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, by default those of the process, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _ParserWithExamples(prog="retain-grpo", description="A per-prompt memory for GRPO in verl, and its tools.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # A command with a module of its own loads no other.
    for module in [name for name in _MODULES if name in arguments[:1]] or _MODULES:
        import_module(f"retain_grpo.cli.{module}").add_to(commands)
    return run_command(parser.parse_args(arguments))


def run_command(args: argparse.Namespace) -> int:
    """Call `args.run(args)`, and return its exit status. A user's mistake becomes one message, and the status 2."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_on_signal)
    try:
        if dashes := [name for name, value in vars(args).items() if isinstance(value, Path) and str(value) == "-"]:
            raise RetainError(f"{dashes[0]} must be the path of a file or a folder. `-` is not a standard stream here.")
        return args.run(args) or 0
    except (RetainError, OSError) as error:
        tell(f"retain-grpo: {error}")
        return 2
    except MemoryError:
        tell("retain-grpo: out of memory. Use a machine with more, or give it fewer or smaller files.")
        return 2
    except ModuleNotFoundError as error:
        tell(f"retain-grpo: this needs {error.name}. Install it, or this package's `cpu` or `vllm` extra.")
        return 2
    except KeyboardInterrupt:
        tell("retain-grpo: interrupted.")
        return 130
