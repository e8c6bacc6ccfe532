"""Whether a run's kept responses will fit on its disk. It is asked before the model loads."""

import shutil
from pathlib import Path

from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponses, Shape
from retain_grpo.core.settings import MemorySettings
from retain_grpo.store import checkpoint
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

# The pool also holds what retained checkpoints need, and replaced responses that have yet to be freed.
_POOL_PER_STORE = 1.5
_MB = 2**20


def most_store_bytes(
    config: DictConfig, settings: MemorySettings, data: RunData, kept: KeptResponses, chats_to_come: int = 0
) -> float:
    """The size of the restored store `kept` at its largest, if every new response is as long as the run allows."""
    rollout = config.actor_rollout_ref.rollout
    longest = Shape(rollout.prompt_length, rollout.response_length, scored=settings.anchor_strength > 0, masked=False)
    carried = sum(kept.entry(key).shape.nbytes for key in kept if key not in data.prompts)
    unbounded = carried + (len(data.prompts) + chats_to_come) * longest.nbytes
    if settings.kept_responses_max_mb is None:
        return unbounded
    protected = (len(data.protected_keys) + chats_to_come) * longest.nbytes  # the bound does not hold these back
    return min(unbounded, max(kept.nbytes, settings.kept_responses_max_mb * _MB) + protected)


def check_room(
    config: DictConfig, settings: MemorySettings, data: RunData, kept: KeptResponses, earlier_run: Path | None
) -> None:
    """Raise RetainError if the responses of an earlier run cannot be copied, and warn if those to come may not fit.

    `kept` is the store as it was restored from the run in `earlier_run`.
    """
    most = most_store_bytes(config, settings, data, kept) if settings.keeps_responses else kept.nbytes
    _check_disk(Path(config.trainer.default_local_dir).absolute(), kept.nbytes, most, earlier_run)


def _check_disk(run_dir: Path, restored: int, most: float, earlier_run: Path | None) -> None:
    """`restored` and `most` are the bytes of the store now, and at its largest."""
    nearest = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    here = earlier_run is None or earlier_run.stat().st_dev == nearest.stat().st_dev
    has_a_pool = (run_dir / checkpoint.POOL_FOLDER).exists()  # an earlier attempt may have made the copy
    if not here and not has_a_pool and restored > free:
        raise RetainError(
            f"The kept responses of {earlier_run} take {restored / _MB:,.0f} MB, and {run_dir} has only "
            f"{free / _MB:,.0f} MB free for their copy. Free some space, or choose another "
            "trainer.default_local_dir."
        )
    wanted = _POOL_PER_STORE * most - (restored if here else 0)
    if wanted > free:
        logger.warning(
            "Kept responses may need %s MB more in %s, if all are as long as the run allows, and %s MB are free. %s",
            f"{wanted / _MB:,.0f}",
            run_dir,
            f"{free / _MB:,.0f}",
            "Free some space, choose another trainer.default_local_dir, or set algorithm.kept_responses_max_mb.",
        )
