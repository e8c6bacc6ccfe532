"""The two-stage benchmark computes what plain training would, and treats the methods alike."""

import copy
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from retain_grpo.bench.stages.language_model import MasterAdamW, Policy, Row
from retain_grpo.bench.stages.methods import DEFAULT_SETTINGS, Method
from retain_grpo.bench.stages.stage import AddedRow, KlLoss, Recipe, Rollouts, Stage
from retain_grpo.bench.stages.tasks import TASKS, Problem, draw_split
from retain_grpo.demo.tiny_model import TinyModel

RECIPE = Recipe(batch_prompts=4, lr=3e-3, response_limit=4)
# One success among seven failures has mean 1/8 and, by the sample formula, standard deviation sqrt(1/8).
UNIT = (7 / 8) / (1 / 8) ** 0.5
FIRST = [(f"{digit}a", f"{digit}\n") for digit in range(8)]
SECOND = [(f"{digit}b", f"{9 - digit}\n") for digit in range(8)]


@pytest.fixture(scope="module")
def tiny():
    """Half-taught, so that its groups hold both successes and failures."""
    torch.set_num_threads(1)
    model = TinyModel(seed=0)
    model.teach([FIRST + SECOND] * 45)
    return model


@pytest.fixture
def policy(tiny):
    model = copy.deepcopy(tiny.model)
    model.zero_grad()
    return Policy(model, tiny.tokenizer.convert_tokens_to_ids("\n"))


@pytest.fixture
def encode(tiny):
    return lambda text: tuple(tiny.tokenizer.encode(text))


@pytest.fixture
def stage(policy, encode):
    def problems(examples):
        return [Problem(prompt, encode(prompt), encode(answer)) for prompt, answer in examples]

    return Stage(policy, RECIPE, problems(SECOND), problems(FIRST), seed=0)


def plain_log_probs(model, row):
    ids = torch.tensor([row.prompt + row.response])
    log_probs = model(ids).logits[0, len(row.prompt) - 1 : -1].log_softmax(dim=-1)
    return log_probs[range(len(row.response)), row.response]


def gradient(policy, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(policy.trainable().values()))])


def record_updates(stage, method, steps):
    """Each update's rollouts and added rows, with the model as it was just before."""
    updates = []
    update = stage.update

    def recording(rollouts, added=(), kl=None):
        updates.append((rollouts, added, copy.deepcopy(stage.policy.model)))
        update(rollouts, added, kl)

    stage.update = recording
    list(islice(Method.parse(method).steps(stage), steps + 1))
    return updates


def test_a_packed_tree_scores_rows_as_a_plain_forward_pass_does(policy, encode):
    texts = [("12+3", "45\n"), ("12+3", "46\n"), ("12+34", "5\n"), ("7", "\n"), ("12+3", "45\n"), ("22+3", "45\n")]
    rows = [Row(encode(prompt), encode(response)) for prompt, response in texts]
    rows += [Row(encode(f"{number}="), encode("1\n")) for number in range(70)]  # more than one pass takes
    for row, score in zip(rows, policy.score(rows), strict=True):
        assert score == pytest.approx(plain_log_probs(policy.model, row).tolist(), abs=1e-4)


def test_exact_pass_rates_agree_with_sampling(stage):
    samples = 2000
    problems = stage.problems[:3] + stage.earlier[:3]
    prompts = [problem.prompt for problem in problems for _ in range(samples)]
    responses = stage.policy.sample(prompts, 3, np.random.default_rng(0))
    counts = Counter(zip(prompts, responses, strict=True))
    sampled = np.array([counts[problem.prompt, problem.answer] / samples for problem in problems])
    exact = stage.policy.pass_rates(problems)
    assert ((exact > 0.1) & (exact < 0.9)).all()
    assert (abs(sampled - exact) < 4 * np.sqrt(exact * (1 - exact) / samples)).all()
    assert all(stage.policy.stop not in response[:-1] for response in responses)
    assert all(len(response) == 3 or response[-1] == stage.policy.stop for response in responses)


@pytest.mark.parametrize("coefficient", [0, 0.5])
def test_the_loss_has_the_gradient_of_the_whole_batch_unpacked(stage, encode, coefficient):
    rows = [Row(encode("1b"), encode(text)) for text in ["8\n", *["7\n"] * 4, *["123\n"] * 3]]
    rows += [Row(encode("2b"), encode("7\n"))] * 8
    rollouts = Rollouts(["1b"] * 8 + ["2b"] * 8, rows, np.array([1.0] + [0.0] * 7 + [1.0] * 8))
    advantages = [UNIT] + [-UNIT / 7] * 7 + [0.0] * 8
    added = AddedRow(Row(encode("3a"), encode("3\n")), np.array([0.7, 0.1]))
    reference = Policy(TinyModel(seed=1).model, stage.policy.stop)

    expected = -(torch.tensor([0.7, 0.1]) * plain_log_probs(stage.policy.model, added.row)).sum()
    for row, advantage in zip(rows, advantages, strict=True):
        log_probs = plain_log_probs(stage.policy.model, row)
        gap = plain_log_probs(reference.model, row).detach() - log_probs
        expected = expected + (coefficient * (gap.exp() - gap - 1).clamp(max=10) - advantage * log_probs).sum()
    response_tokens = 13 * 2 + 3 * 4

    loss = stage.loss(rollouts, [added], KlLoss(reference, coefficient) if coefficient else None)
    torch.testing.assert_close(
        gradient(stage.policy, loss), gradient(stage.policy, expected / response_tokens), atol=1e-5, rtol=1e-3
    )
    assert stage.costs.trained_tokens == 5 * 4 + 3 * 6 + 4 + (8 * 4 if coefficient else 0)


def test_the_optimiser_is_adamw_with_clipping(policy, encode):
    twin = Policy(copy.deepcopy(policy.model), policy.stop)
    ours = MasterAdamW(policy, lr=1e-2)
    theirs = torch.optim.AdamW(twin.trainable().values(), lr=1e-2, weight_decay=0.01)
    for size in (100, 0.001, 1):  # clipped, not clipped, and as it comes
        for each in (policy, twin):
            (size * each.log_probs([Row(encode("1a"), encode("5\n"))]).sum()).backward()
        ours.step()
        torch.nn.utils.clip_grad_norm_(twin.trainable().values(), 1.0)
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(policy.model.state_dict(), twin.model.state_dict(), atol=1e-4, rtol=0)


def test_frozen_layers_and_embeddings_stay_as_they_were(policy, encode):
    halved = Policy(policy.model, policy.stop, frozen_share=0.5)
    before = copy.deepcopy(halved.model.state_dict())
    halved.log_probs([Row(encode("1a"), encode("5\n"))]).sum().backward()
    MasterAdamW(halved, lr=1e-2).step()
    moved = {name for name, weight in halved.model.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if name.startswith(("model.layers.1.", "model.norm."))}


def test_updates_too_small_for_bfloat16_add_up(policy):
    policy.model.to(torch.bfloat16)
    weight = policy.model.model.norm.weight
    weight.data.fill_(1.0)
    optimiser = MasterAdamW(policy, lr=1e-3)  # bfloat16 has no number between 1 and 1.0078
    for _ in range(16):
        weight.grad = torch.full_like(weight, -0.01)
        optimiser.step()
    assert weight.tolist() == pytest.approx([1.016] * len(weight), abs=0.004)


@pytest.mark.parametrize("method", DEFAULT_SETTINGS)
def test_every_method_trains_on_equal_rollouts(stage, method):
    updates = record_updates(stage, method, steps=3)
    assert [len(rollouts.rows) for rollouts, _, _ in updates] == [4 * 8] * 3
    assert stage.costs.rollouts == 3 * 4 * 8
    assert stage.costs.protecting_rollouts == (8 * 8 if method in ("rehearsal", "anchors") else 0)
    of_stage_1 = sum(key.endswith("a") for rollouts, _, _ in updates for key in rollouts.keys)
    assert of_stage_1 == (3 * 8 if method == "mixing" else 0)


def test_anchors_push_stage_1_by_what_it_has_lost_since_the_start(stage):
    start = copy.deepcopy(stage.policy.model)
    answers = {problem.prompt: problem.answer for problem in stage.earlier}
    pushes = []
    for _, added, model in record_updates(stage, "anchors:weight=2,floor=0.1,row_share=0.25", steps=4):
        assert len(added) == 8
        for extra in (extra for extra in added if extra.row.prompt in answers):
            assert extra.row.response == answers[extra.row.prompt]
            ratio = (plain_log_probs(model, extra.row) - plain_log_probs(start, extra.row)).exp().detach().numpy()
            assert extra.advantages == pytest.approx(2 * UNIT * ((1 - ratio).clip(0) + 0.1), abs=1e-3)
            pushes += (1 - ratio).tolist()
    assert min(pushes) < 0 < 0.1 < max(pushes)


def test_rehearsal_pushes_every_token_alike(stage):
    for _, added, _ in record_updates(stage, "rehearsal:weight=0.5,row_share=0.25", steps=2):
        assert np.concatenate([extra.advantages for extra in added]) == pytest.approx([0.5 * UNIT] * 8 * 2, abs=1e-4)


def test_a_response_that_hit_the_limit_is_never_replayed(stage):
    stage.recipe = replace(RECIPE, response_limit=2)
    updates = record_updates(stage, "rehearsal", steps=2)
    assert all(rollouts.rewards.any() and not added for rollouts, added, _ in updates)


@pytest.mark.parametrize("task", TASKS)
def test_problems_are_distinct_and_their_answers_right(tiny, task):
    split = draw_split(task, tiny.tokenizer, training=96, held_out=64, seed=0)
    problems = split.training + split.held_out
    assert len({problem.prompt for problem in problems}) == 160
    for problem in problems:
        lines = "".join(tiny.tokenizer.convert_ids_to_tokens(problem.prompt + problem.answer)).splitlines()
        assert len(set(lines)) == 2
        assert all(eval(line.replace("=", "==")) for line in lines)
        assert len(problem.answer) < Recipe().response_limit
