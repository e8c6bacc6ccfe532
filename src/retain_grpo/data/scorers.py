"""Which data sources verl's built-in scorer knows."""

import io
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout


def unscorable_sources(sources: Iterable[str]) -> list[str]:
    """Those of `sources` that verl's scorer has no rule for.

    The installed verl is asked to score an empty answer, since forks add sources of their own.
    """
    from verl.utils.reward_score import default_compute_score

    def is_unknown(source: str) -> bool:
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                default_compute_score(source, "", "")
        except Exception as error:  # any other failure is about the empty answer, and came from a scorer
            return isinstance(error, NotImplementedError)
        return False

    return sorted(filter(is_unknown, set(sources)))


def unscorable_message(sources: list[str]) -> str:
    """What to tell the user of the sources that `unscorable_sources` found."""
    return f"verl cannot score data_source {sources}. Set reward.custom_reward_function.path."
