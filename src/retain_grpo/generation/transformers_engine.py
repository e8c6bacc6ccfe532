"""Batched sampling with transformers. A prompt is run once, and its samples share the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from retain_grpo.generation.interface import Request, Sample, Sampling

_FIRST_BUDGET = 2048
_BUDGET_GROWTH = 4
_MAX_CACHED_TOKENS = 65536


def stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """The tokens at which vLLM stops: the tokenizer's end token, and those of the generation config."""
    configured = getattr(model.generation_config, "eos_token_id", None)
    listed = configured if isinstance(configured, list) else [configured]
    return {token for token in (*listed, tokenizer.eos_token_id) if token is not None}


class TransformersEngine:
    """Samples from a causal language model that is already loaded.

    A sample depends on its own seed alone, whatever shares its batch (up to float rounding in the model).
    `max_rows` and `_MAX_CACHED_TOKENS` bound a batch, and so the memory that it takes.
    """

    def __init__(self, model: Any, stop_ids: set[int], max_rows: int = 256) -> None:
        self.model = model.eval()
        self._stop_ids = stop_ids
        self._max_rows = max_rows

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """For each request, one sample for each of its seeds.

        A batch must have room for its longest sample, and most end far short of a long limit. So rows start with a
        small budget, and one that uses it up is drawn again, from the same seed, with a larger one.
        """
        rows = [(request, seed) for request in requests for seed in request.seeds]
        samples: dict[int, Sample] = {}
        budget = _FIRST_BUDGET
        while len(samples) < len(rows):
            waiting = {}
            for place, (request, seed) in enumerate(rows):
                if place not in samples:
                    waiting[place] = (replace(request, max_tokens=min(request.max_tokens, budget)), seed)
            for places in self._batches(waiting):
                drawn = self._sample([waiting[place] for place in places], sampling)
                for place, sample in zip(places, drawn, strict=True):
                    if not sample.truncated or rows[place][0].max_tokens <= budget:
                        samples[place] = sample
            budget *= _BUDGET_GROWTH
        in_order = (samples[place] for place in range(len(rows)))
        return [[next(in_order) for _ in request.seeds] for request in requests]

    def _batches(self, rows: dict[int, tuple[Request, int]]) -> Iterator[list[int]]:
        """The keys of (request, seed) rows in batches, sorted so that equal prompts meet and little is padded."""
        batch: list[int] = []
        for place in sorted(rows, key=lambda place: (len(rows[place][0].prompt_ids), rows[place][0].prompt_ids)):
            request = rows[place][0]
            length = len(request.prompt_ids) + request.max_tokens
            if batch and (len(batch) >= self._max_rows or (len(batch) + 1) * length > _MAX_CACHED_TOKENS):
                yield batch
                batch = []
            batch.append(place)
        if batch:
            yield batch

    @torch.inference_mode()
    def _sample(self, rows: list[tuple[Request, int]], sampling: Sampling) -> list[Sample]:
        """One sample for each (request, seed) row. A row leaves the batch when it ends."""
        logits, cache, mask = self._prefill([request.prompt_ids for request, _ in rows])
        stop_ids = set() if sampling.ignore_eos else self._stop_ids
        budgets = [request.max_tokens for request, _ in rows]
        uniforms = np.stack([np.random.default_rng(seed).random(max(budgets)) for _, seed in rows])
        tokens: list[list[int]] = [[] for _ in rows]
        log_probs: list[list[float]] = [[] for _ in rows]
        active = list(range(len(rows)))
        for step in range(max(budgets)):
            chosen, chosen_log_probs = _choose(logits, torch.tensor(uniforms[active, step]).to(mask.device), sampling)
            going = []  # positions in `active`
            drawn = zip(active, chosen.tolist(), chosen_log_probs.tolist(), strict=True)
            for position, (row, token, log_prob) in enumerate(drawn):
                tokens[row].append(token)
                log_probs[row].append(log_prob)
                if token not in stop_ids and step + 1 < budgets[row]:
                    going.append(position)
            if not going:
                break
            if len(going) < len(active):
                cache.reorder_cache(torch.tensor(going, device=mask.device))
                active = [active[position] for position in going]
                chosen = chosen[going]
                mask = mask[going]
            positions = mask.sum(dim=1, keepdim=True)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            inputs = {"input_ids": chosen[:, None], "attention_mask": mask, "position_ids": positions}
            logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits[:, -1]
        return [Sample(ids, ids[-1] not in stop_ids, values) for ids, values in zip(tokens, log_probs, strict=True)]

    def _prefill(self, prompts: list[tuple[int, ...]]) -> tuple[torch.Tensor, Any, torch.Tensor]:
        """Run the prompts. Returns next-token logits (rows, vocabulary), the cache, and the mask (rows, width)."""
        distinct = {prompt: position for position, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        device = self.model.device
        ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct], device=device)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        output = self.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1
        )
        source = torch.tensor([distinct[prompt] for prompt in prompts], device=device)
        output.past_key_values.reorder_cache(source)
        return output.logits[source, -1], output.past_key_values, mask[source]


def _choose(logits: torch.Tensor, uniforms: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """Invert each row's distribution at its own uniform number. Returns tokens and log-probabilities, (rows,)."""
    scores: Any = logits.float()
    if sampling.temperature == 0:
        log_probs, tokens = scores.log_softmax(dim=-1).max(dim=-1)
        return tokens, log_probs
    scores = scores / sampling.temperature
    no_history: Any = None
    if sampling.top_k > 0:
        scores = TopKLogitsWarper(sampling.top_k)(no_history, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(no_history, scores)
    chances = scores.softmax(dim=-1)
    cumulative = chances.cumsum(dim=-1, dtype=torch.float64)
    if not torch.isfinite(cumulative[:, -1]).all():
        raise FloatingPointError("The model gave NaN logits: its weights have diverged, or its dtype overflows.")
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0], chances.gather(1, tokens)[:, 0].log()
