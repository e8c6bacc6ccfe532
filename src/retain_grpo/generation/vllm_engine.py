"""Sampling with vLLM's offline engine."""

import os
from collections.abc import Sequence
from typing import Any

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from retain_grpo.generation.interface import Request, Sample, Sampling

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmEngine:
    """Samples from a model that it loads into vLLM, with a LoRA adapter if there is one.

    A seed on any request turns vLLM's fast sampler off, so the requests' seeds are used only if `repeatable`.
    `arguments` are for `vllm.LLM`.
    """

    def __init__(self, model: str, adapter: str | None, adapter_rank: int, repeatable: bool, **arguments: Any) -> None:
        self._repeatable = repeatable
        self._lora = None
        if adapter is not None:
            self._lora = LoRARequest("adapter", 1, adapter)
            rank = next((size for size in _LORA_RANKS if size >= adapter_rank), adapter_rank)
            arguments = {"enable_lora": True, "max_lora_rank": rank, **arguments}
        # In a process of its own, the engine batches requests as they happen to arrive, and that changes the logits.
        if repeatable and os.environ.get("VLLM_BATCH_INVARIANT") != "1":
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._llm = LLM(model=model, **arguments)

    def close(self) -> None:
        """Free the GPU for the next checkpoint. An engine in our own process is never collected without this."""
        self._llm.llm_engine.engine_core.shutdown()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        # One call for each sample, so that each can have its own seed. The prefix cache shares the prompt's prefill.
        rows = [(request, seed if self._repeatable else None) for request in requests for seed in request.seeds]
        outputs = self._llm.generate(
            [{"prompt_token_ids": list(request.prompt_ids)} for request, _ in rows],
            [
                SamplingParams(**vars(sampling), max_tokens=request.max_tokens, seed=seed, detokenize=False)
                for request, seed in rows
            ],
            lora_request=self._lora,
            use_tqdm=False,
        )
        drawn = (output.outputs[0] for output in outputs)
        samples = (Sample(list(sample.token_ids), sample.finish_reason == "length") for sample in drawn)
        return [[next(samples) for _ in request.seeds] for request in requests]
