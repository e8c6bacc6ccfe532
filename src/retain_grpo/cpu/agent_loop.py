"""Gives every rollout its own seed, so that samples do not depend on the order in which requests arrive.

verl's requests for the n samples of a prompt are identical but for a random id.
"""

from typing import Any, ClassVar

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from retain_grpo.generation.interface import derive_seed

SEEDED_LOOP = "seeded_single_turn_agent"
SEED_COLUMN = "sample_seed"


@register(SEEDED_LOOP)
class SeededAgentLoop(SingleTurnAgentLoop):
    """verl's single-turn agent loop, which also sends the server a seed made from the row's seed and its session.

    It holds no state of a rollout, so a worker may use the `latest` instance again.
    """

    latest: ClassVar["SeededAgentLoop | None"] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        SeededAgentLoop.latest = self

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        if SEED_COLUMN in row:
            sampling_params = {**sampling_params, "seed": derive_seed(int(row[SEED_COLUMN]), row.get("session_id"))}
        return await super().run(sampling_params, **row)
