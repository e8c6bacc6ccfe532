"""What became of each prompt of a set, as one table that the figures and the page's list both draw on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from retain_grpo.runs.falls import SHAPES, Falls, search_falls
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.recorded import Recorded
from retain_grpo.runs.run import Run
from retain_grpo.util.types import Bools, Floats, Ints


@dataclass(frozen=True)
class Findings:
    """One set of prompts, judged. `table` is `prompts.prompts` with the columns that `_judged` adds."""

    prompts: PromptSet
    recorded: Recorded | None  # if the set is that of a history
    table: pd.DataFrame


def judge(run: Run) -> list[Findings]:
    """The findings of each of a run's sets, in their order."""
    return [Findings(each, run.recorded if each.name == TRAINING else None, _judged(each)) for each in run.sets]


def _judged(prompts: PromptSet) -> pd.DataFrame:
    falls = search_falls(prompts.visits, len(prompts.prompts))
    length = prompts.length
    has_verdict = prompts.doubt is None
    cut_off = _only_cut_off(prompts, falls) & has_verdict
    forgotten = falls.forgotten & has_verdict & ~cut_off
    # A protected prompt's one group is how it began. To show that as its latest would say that it was kept.
    not_sampled_again = ~prompts.prompts.trained.to_numpy() & (length == 1)
    high_stop = falls.high.stop + not_sampled_again
    low_start = falls.low.start + not_sampled_again

    def rate(start: Ints | int, stop: Ints) -> Floats:
        with np.errstate(invalid="ignore"):  # NaN for no visits
            return prompts.total("successes", start, stop) / prompts.total("count", start, stop)

    first_rate = rate(0, length.clip(max=1))
    last_rate = rate((length - 1).clip(min=0) + not_sampled_again, length)
    return prompts.prompts.assign(
        visits=length,
        forgotten=forgotten,
        cut_off=cut_off,
        not_sampled_again=not_sampled_again,
        recovered=falls.recovered & has_verdict,
        too_few_samples=falls.too_few & ~not_sampled_again,
        too_few_if_late=falls.too_few_if_late & ~not_sampled_again,
        never_solved=rate(0, length) == 0,
        first_pass_rate=first_rate,
        last_pass_rate=last_rate,
        # From the first visit to the latest.
        change=np.where((length > 1) & has_verdict, last_rate - first_rate, np.nan),
        shape=pd.Categorical.from_codes(np.where(forgotten, falls.shape, -1), SHAPES),
        p_value=falls.p_value,
        before=rate(falls.high.start, high_stop),
        after=rate(low_start, falls.low.stop),
        high_start=falls.high.start,
        high_stop=high_stop,
        low_start=low_start,
        low_stop=falls.low.stop,
    )


def _only_cut_off(prompts: PromptSet, falls: Falls) -> Bools:
    """Which falls would not be significant if the rollouts that were cut off had all been right, (prompts,)."""
    visits = prompts.visits
    if "cut_off" not in visits:
        return np.zeros_like(falls.forgotten)
    in_doubt = falls.forgotten & (prompts.total("cut_off", falls.low.start, falls.low.stop) > 0)
    if not in_doubt.any():
        return in_doubt
    theirs = visits[in_doubt[visits.prompt]]
    at_best = search_falls(theirs.assign(successes=theirs.successes + theirs.cut_off), len(in_doubt))
    return in_doubt & (at_best.recovered | (at_best.p_value > falls.bar))
