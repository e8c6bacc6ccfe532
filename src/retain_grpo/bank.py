"""The public `retain_grpo.PromptMemoryBank`: the core's bank, joined to its file format."""

from pathlib import Path

from retain_grpo.core import bank
from retain_grpo.util.files import read_json
from retain_grpo.util.types import PathLike


# The methods import the store when they are called, because `import retain_grpo` must need numpy alone.
class PromptMemoryBank(bank.PromptMemoryBank):
    """Remembers how well each prompt has been solved, and can be saved to a file and loaded again.

    `retain_advantages` and `ema_advantages` read and update it. Keys are strings or integers, and 1 and "1" are
    different prompts.
    """

    def save(self, path: PathLike) -> None:
        """Write the bank as versioned JSON. If that fails, any earlier file stays whole."""
        from retain_grpo.store import bank_file

        bank_file.write(Path(path).expanduser(), self)

    @classmethod
    def load(cls, path: PathLike) -> "PromptMemoryBank":
        """Read a whole bank, or raise RetainError naming the file.

        `path` is a bank file, the folder that `retain-grpo import` wrote, a checkpoint or a run's folder. Of a run,
        it reads the bank that a restart would take.
        """
        from retain_grpo.store import bank_file, edits

        file = edits.find_bank(Path(path))
        return bank_file.parse(cls, read_json(file), file)
