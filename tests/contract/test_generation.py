from collections import Counter

import pytest
import torch

from retain_grpo.generation.interface import Request, Sampling
from retain_grpo.generation.transformers_engine import TransformersEngine

REQUESTS = [
    Request((20, 21, 22, 23, 24), (1, 2, 3), 9),
    Request((30,), (4, 5), 6),
    Request((20, 21, 22, 23, 24), (6,), 2),
]
STOPS = set(range(10))


def test_log_probabilities_match_a_plain_forward_pass_despite_padding_sharing_and_early_stops(tiny):
    groups = TransformersEngine(tiny.model, STOPS).generate(REQUESTS, Sampling(temperature=0.7))
    for request, samples in zip(REQUESTS, groups, strict=True):
        for sample in samples:
            logits = tiny.model(torch.tensor([[*request.prompt_ids, *sample.token_ids]])).logits[
                0, len(request.prompt_ids) - 1 : -1
            ]
            expected = (logits / 0.7).log_softmax(dim=-1)[range(len(logits)), sample.token_ids]
            assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
            assert not STOPS & set(sample.token_ids[:-1])
            assert sample.truncated == (sample.token_ids[-1] not in STOPS)
            assert len(sample.token_ids) == request.max_tokens or not sample.truncated
    assert {sample.truncated for samples in groups for sample in samples} == {True, False}


def test_samples_do_not_depend_on_order_or_batching(tiny):
    def tokens(requests, rows):
        groups = TransformersEngine(tiny.model, STOPS, max_rows=rows).generate(requests, Sampling())
        return [[sample.token_ids for sample in samples] for samples in groups]

    assert tokens(REQUESTS, 256) == tokens(REQUESTS[::-1], 1)[::-1]


def test_a_long_limit_neither_shrinks_the_batches_nor_changes_the_samples(tiny, monkeypatch):
    monkeypatch.setattr("retain_grpo.generation.transformers_engine._MAX_CACHED_TOKENS", 64)

    def tokens():
        engine = TransformersEngine(tiny.model, STOPS)
        (samples,) = engine.generate([Request((30,), tuple(range(16)), 60)], Sampling())
        return [(sample.token_ids, sample.truncated) for sample in samples]

    one_by_one = tokens()
    sizes = []
    sample = TransformersEngine._sample

    def noting_the_size(self, rows, sampling):
        sizes.append(len(rows))
        return sample(self, rows, sampling)

    monkeypatch.setattr(TransformersEngine, "_sample", noting_the_size)
    monkeypatch.setattr("retain_grpo.generation.transformers_engine._FIRST_BUDGET", 3)
    assert tokens() == one_by_one and max(len(ids) for ids, _ in one_by_one) > 12
    assert sizes[0] == 16


@pytest.mark.parametrize("top_k", [-1, 3])
def test_tokens_follow_the_models_distribution(tiny, top_k):
    (samples,) = TransformersEngine(tiny.model, STOPS, 8000).generate(
        [Request((30,), tuple(range(8000)), 1)], Sampling(top_k=top_k)
    )
    chances = tiny.model(torch.tensor([[30]])).logits[0, -1].softmax(dim=-1).detach()
    if top_k > 0:
        chances[chances < chances.topk(top_k).values[-1]] = 0
    counts = Counter(sample.token_ids[0] for sample in samples)
    distance = (
        sum(abs(counts[token] / 8000 - chance) for token, chance in enumerate((chances / chances.sum()).tolist())) / 2
    )
    assert distance < 0.06
    assert len(counts) == 3 if top_k > 0 else len(counts) > 50  # transformers' own default would stop at 50
