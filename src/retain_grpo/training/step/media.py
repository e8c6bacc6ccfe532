"""The images, video and audio of a kept response. They are not stored with it: it takes them from its own prompt."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.training.config import seams
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.step.rollouts import Rollouts
from retain_grpo.util.errors import RetainError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class ModelInputs:
    """What verl's actor needs of a row besides its tokens, under verl's names."""

    position_ids: torch.Tensor  # (tokens,), or (4, tokens) for a model that gives images positions in space
    multi_modal_inputs: dict[str, Any]


class Media:
    """Gives replayed rows the images, video and audio of their prompts, through verl's own processing.

    With no `processor`, it finds no media and changes nothing.
    """

    def __init__(
        self,
        config: DictConfig,
        data: RunData,
        tokenizer: "PreTrainedTokenizerBase",
        processor: "ProcessorMixin | None",
    ) -> None:
        self._data = data
        self._verl = None if processor is None else _verls_preparation(config, tokenizer, processor)
        names = (getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio"))
        self._placeholders = [tokenizer.convert_tokens_to_ids(str(name)) for name in names if name]
        self._latest: dict[tuple[object, bytes], ModelInputs] = {}

    @property
    def in_use(self) -> bool:
        """Whether the model has a processor, and the run adds rows."""
        return self._verl is not None

    def in_response(self, response: KeptResponse) -> bool:
        """Whether a tool returned an image. No prompt holds that one, so the response cannot be kept."""
        return self.in_use and bool(np.isin(response.response_ids, self._placeholders).any())

    def check_carried(self, kept: KeptResponses) -> None:
        """Raise RetainError if a kept response needs the media of a prompt that is in none of the run's files."""
        if not self.in_use:
            return
        lost = [key for key in kept if key not in self._data.prompts and self._in_prompt(kept[key])]
        if lost:
            raise RetainError(
                f"{len(lost)} kept responses, such as that of {lost[0]}, need the images, video or audio of prompts "
                "that are in none of this run's files. Name the earlier stage's data in algorithm.protect_files."
            )

    def shortest_with_media(self, rollouts: Rollouts) -> KeptResponse | None:
        """A rollout of the shortest prompt that has media, if there is one. Filler rows borrow that prompt.

        A micro-batch may hold nothing but fillers, and verl's Qwen2-VL fails on one with no image under transformers 5.
        """
        if not self.in_use:
            return None
        rows = {key: row for row, key in enumerate(rollouts.keys) if key in self._data.prompts}
        responses = rollouts.fetch(list(rows.values())) if rows else []
        found = []
        for key, response in zip(rows, responses, strict=True):
            if response is not None and self._in_prompt(response):
                found.append(replace(response, key=key))
        return min(found, key=lambda response: len(response.prompt_ids), default=None)

    def inputs_of(self, responses: Sequence[KeptResponse]) -> list[ModelInputs | None]:
        """The model's inputs besides tokens for each response, or None for a filler of plain text.

        A step scores rows and then trains on them, so those of the latest call are cached.
        """
        if not self.in_use:
            return [None] * len(responses)
        names = [(response.key, response.response_ids.tobytes()) for response in responses]
        wanted = {name: response for name, response in zip(names, responses, strict=True) if response.key is not None}
        held = {name: self._latest[name] for name in wanted if name in self._latest}
        new = {name: response for name, response in wanted.items() if name not in held}
        with ThreadPoolExecutor() as threads:
            self._latest = held | dict(zip(new, threads.map(self._prepare, new.values()), strict=True))
        return [self._latest.get(name) for name in names]

    def _in_prompt(self, response: KeptResponse) -> bool:
        return self.in_use and bool(np.isin(response.prompt_ids, self._placeholders).any())

    def _prepare(self, response: KeptResponse) -> ModelInputs:
        verl: Any = self._verl
        key = str(response.key)
        media = {}
        if key in self._data.prompts:
            media = asyncio.run(verl.process_vision_info(list(self._data.row(key)["raw_prompt"])))
        if self._in_prompt(response) and not media:
            raise RetainError(
                f"The agent loop gave {key} an image, video or audio that its row lacks, so the actor cannot be given "
                "it again. Put that in the data, or turn rescue, anchors and skipping off."
            )
        ids = torch.from_numpy(np.concatenate([response.prompt_ids, response.response_ids])).long()[None]
        output = SimpleNamespace(multi_modal_data=media, mm_processor_kwargs=None)
        inputs = verl._compute_multi_modal_inputs(output, ids)
        return ModelInputs(verl._compute_position_ids(ids, torch.ones_like(ids), inputs)[0], inputs)


def _verls_preparation(config: DictConfig, tokenizer: "PreTrainedTokenizerBase", processor: "ProcessorMixin") -> Any:
    """verl's own methods for a rollout's media, on an object with no rollout server, so that a replay gets the same."""
    if missing := list(seams.faults(seams.MEDIA)):
        raise RetainError("\n".join(missing))
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
    from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
    from verl.utils.dataset.rl_dataset import get_dataset_class

    class Preparation(SingleTurnAgentLoop, AgentLoopWorker):
        def __init__(self) -> None:
            self.tokenizer = tokenizer
            self.processor = processor
            self.dataset_cls = get_dataset_class(config.data)
            self.data_config = config.data
            self.mm_processor_kwargs = config.data.get("mm_processor_kwargs", {})

    return Preparation()
