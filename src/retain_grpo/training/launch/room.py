"""Whether a run's kept responses will fit in their bound and on its disk. It is asked before the model loads."""

import math
import shutil
from pathlib import Path

from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponses, Shape
from retain_grpo.core.settings import MemorySettings
from retain_grpo.store import checkpoint
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger
from retain_grpo.util.types import PromptKey

# The pool also holds what retained checkpoints need, and replaced responses that have yet to be freed.
_POOL_PER_STORE = 1.5
_MB = 2**20


def most_kept_bytes(config: DictConfig, settings: MemorySettings, prompts: int) -> int:
    """What the kept responses of so many prompts would count with no bound, if each were as long as the run allows."""
    rollout = config.actor_rollout_ref.rollout
    longest = Shape(rollout.prompt_length, rollout.response_length, scored=settings.anchor_strength > 0, masked=False)
    return prompts * longest.nbytes


def check_room(
    config: DictConfig, settings: MemorySettings, data: RunData, kept: KeptResponses, earlier_run: Path | None
) -> None:
    """Raise RetainError if responses that must stay cannot, and warn if those to come may not fit.

    `kept` is the store as it was restored from the run in `earlier_run`, before its bound applies.
    """
    carried = [key for key in kept if key not in data.prompts]
    most = sum(kept.entry(key).shape.nbytes for key in carried) + most_kept_bytes(config, settings, len(data.prompts))
    bound_mb = settings.kept_responses_max_mb
    if not settings.keeps_responses:
        most = kept.nbytes
    elif bound_mb is not None:
        most = min(most, math.ceil(bound_mb * _MB))
        if settings.anchor_strength:
            _check_bound(config, settings, bound_mb, kept, protected={*data.protected_keys, *carried})
    _check_disk(Path(config.trainer.default_local_dir).absolute(), min(kept.nbytes, most), most, earlier_run)


def _check_bound(
    config: DictConfig, settings: MemorySettings, bound_mb: float, kept: KeptResponses, protected: set[PromptKey]
) -> None:
    shapes = [kept.entry(key).shape for key in protected if key in kept]
    held = sum(shape.nbytes for shape in shapes)
    once_scored = sum(shape._replace(scored=True).nbytes for shape in shapes)
    most = once_scored + most_kept_bytes(config, settings, len(protected) - len(shapes))
    remedy = f"Raise it to {math.ceil(most / _MB)}, or set it to null for no bound."
    if held > bound_mb * _MB:
        raise RetainError(
            f"algorithm.kept_responses_max_mb is {bound_mb:g}, which would evict protected responses: the "
            f"{len(shapes)} that are kept take {held / _MB:.4g} MB. {remedy}"
        )
    if most > bound_mb * _MB:
        logger.warning(
            "algorithm.kept_responses_max_mb is %g, which may evict protected responses: those of the %d protected "
            "prompts can take %.4g MB. %s",
            bound_mb,
            len(protected),
            most / _MB,
            remedy,
        )


def _check_disk(run_dir: Path, restored: int, most: int, earlier_run: Path | None) -> None:
    """`restored` and `most` are the bytes of the store now, and at its largest."""
    nearest = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    here = earlier_run is None or earlier_run.stat().st_dev == nearest.stat().st_dev
    remedy = "Free some space, choose another trainer.default_local_dir, or set algorithm.kept_responses_max_mb."
    has_a_pool = (run_dir / checkpoint.POOL_FOLDER).exists()  # an earlier attempt may have made the copy
    if not here and not has_a_pool and restored > free:
        raise RetainError(
            f"The kept responses of {earlier_run} take {restored / _MB:,.0f} MB, and {run_dir} has only "
            f"{free / _MB:,.0f} MB free for their copy. {remedy}"
        )
    wanted = _POOL_PER_STORE * most - (restored if here else 0)
    if wanted > free:
        logger.warning(
            "Kept responses may need %s MB more in %s, if all are as long as the run allows, and %s MB are free. %s",
            f"{wanted / _MB:,.0f}",
            run_dir,
            f"{free / _MB:,.0f}",
            remedy,
        )
