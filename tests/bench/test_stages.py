"""The two-stage benchmark computes what plain training would, and treats the methods alike."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.common.language_model import LanguageModel, MasterAdamW
from benchmarks.common.methods import parse_methods
from benchmarks.common.policy import PAD
from benchmarks.common.problems import Problem, ProblemSet
from benchmarks.common.recipe import Recipe
from benchmarks.common.results import read_results
from benchmarks.common.trainer import Trainer
from benchmarks.stages.methods import METHODS
from benchmarks.stages.pairs import PAIRS
from benchmarks.stages.tables import outcome_table, stage_arms
from benchmarks.stale import stale_records
from benchmarks.tasks.one_shot import TASKS, draw_split
from retain_grpo.demo.tiny_model import TinyModel

pytestmark = pytest.mark.slow

RECIPE = Recipe(8, 0, steps=3, batch_prompts=4, lr=3e-3, response_limit=4)
# One success among seven failures has mean 1/8 and, by the sample formula, standard deviation sqrt(1/8).
UNIT = (7 / 8) / (1 / 8) ** 0.5
FIRST = [(f"{digit}a", f"{digit}\n") for digit in range(8)]
SECOND = [(f"{digit}b", f"{9 - digit}\n") for digit in range(8)]
NAMES = [method.name for method in METHODS]


@pytest.fixture(scope="module")
def taught():
    """Half-taught, so that its groups hold both successes and failures."""
    torch.set_num_threads(1)
    model = TinyModel(seed=0)
    model.teach([FIRST + SECOND] * 45)
    return model


@pytest.fixture
def policy(taught):
    model = copy.deepcopy(taught.model)
    model.zero_grad()
    return LanguageModel(model, taught.tokenizer.convert_tokens_to_ids("\n"))


@pytest.fixture
def problems(taught):
    encode = taught.tokenizer.encode
    return lambda examples: [Problem(tuple(encode(prompt)), [tuple(encode(answer))]) for prompt, answer in examples]


@pytest.fixture
def trainer_with(policy, problems):
    return lambda **changes: Trainer(policy, replace(RECIPE, **changes), 0, problems(SECOND), {}, problems(FIRST))


def plain_log_probs(model, prompt, response):
    ids = torch.tensor([[*prompt, *response]])
    return model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)[range(len(response)), list(response)]


def gradient(policy, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(policy.trainable().values()))])


def total_log_prob(policy, problems):
    data = ProblemSet(problems, policy.end)
    return policy(data.prompts, data.answers).log_probs.sum()


def record_updates(trainer, method):
    """Each update's rollouts and added rows, with the model as it was just before."""
    updates = []
    train = trainer.train

    def recording(batch, advantages, added=None, loss=None):
        updates.append((batch, added, copy.deepcopy(trainer.policy.model)))
        train(batch, advantages, added, loss)

    trainer.train = recording
    trainer.run(*parse_methods([method], METHODS))
    return updates


def test_a_packed_tree_has_the_scores_and_the_gradient_of_a_plain_forward_pass(policy, problems):
    rows = problems([("12+3", "45\n"), ("12+3", "46\n"), ("12+34", "5\n"), ("7", "\n"), ("12+3", "45\n")])
    data = ProblemSet(rows, policy.end)
    assert (data.prompts == PAD).any()
    plain = [plain_log_probs(policy.model, row.prompt, *row.answers) for row in rows]
    for score, expected in zip(policy.score(data.prompts, data.answers), plain, strict=True):
        assert score == pytest.approx([*expected.tolist(), *[0] * (3 - len(expected))], abs=1e-4)
    packed = gradient(policy, total_log_prob(policy, rows))
    torch.testing.assert_close(packed, gradient(policy, torch.cat(plain).sum()), atol=1e-4, rtol=1e-3)


def test_exact_pass_rates_agree_with_sampling(policy, problems):
    samples = 2000
    data = ProblemSet(problems(FIRST[:3] + SECOND[:3]), policy.end, response_length=3)
    problem = np.repeat(np.arange(6), samples)
    responses = data.sample(policy, problem, np.random.default_rng(0))
    sampled = data.rewards(problem, responses).reshape(6, -1).mean(axis=1)
    exact = data.pass_rates(policy)
    assert ((exact > 0.1) & (exact < 0.9)).all()
    assert (abs(sampled - exact) < 4 * np.sqrt(exact * (1 - exact) / samples)).all()
    assert (np.diff((responses == policy.end).astype(int)) >= 0).all()


def test_the_optimiser_is_adamw_with_clipping(policy, problems):
    twin = copy.deepcopy(policy)
    ours = MasterAdamW(policy, lr=1e-2)
    theirs = torch.optim.AdamW(twin.trainable().values(), lr=1e-2, weight_decay=0.01)
    for size in (100, 0.001, 1):  # clipped, not clipped, and as it comes
        for each in (policy, twin):
            (size * total_log_prob(each, problems([("1a", "5\n")]))).backward()
        ours.step()
        torch.nn.utils.clip_grad_norm_(twin.trainable().values(), 1.0)
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(policy.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)


def test_frozen_layers_and_embeddings_stay_as_they_were(policy, problems):
    halved = LanguageModel(policy.model, policy.end, frozen_share=0.5)
    before = copy.deepcopy(halved.model.state_dict())
    total_log_prob(halved, problems([("1a", "5\n")])).backward()
    halved.optimizer(1e-2)()
    moved = {name for name, weight in halved.model.state_dict().items() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if name.startswith(("model.layers.1.", "model.norm."))}


def test_updates_too_small_for_bfloat16_add_up(policy):
    policy.model.to(torch.bfloat16)
    weight = policy.model.model.norm.weight
    weight.data.fill_(1.0)
    step = policy.optimizer(1e-3)  # bfloat16 has no number between 1 and 1.0078
    for _ in range(16):
        weight.grad = torch.full_like(weight, -0.01)
        step()
    assert weight.tolist() == pytest.approx([1.016] * len(weight), abs=0.004)


@pytest.mark.parametrize("method", NAMES)
def test_every_method_trains_on_equal_rollouts(trainer_with, method):
    trainer = trainer_with()
    updates = record_updates(trainer, method)
    assert [len(batch) for batch, _, _ in updates] == [4 * 8] * 3
    assert trainer.costs.rollouts == 3 * 4 * 8
    assert trainer.costs.protecting_rollouts == (8 * 8 if method in ("rehearsal", "anchors") else 0)
    of_stage_1 = sum(np.isin(batch.problem, trainer.earlier).sum() for batch, _, _ in updates)
    assert of_stage_1 == (3 * 8 if method == "mixing" else 0)


def test_anchors_push_stage_1_by_what_it_has_lost_since_the_start(trainer_with, problems):
    trainer = trainer_with(steps=4)
    start = copy.deepcopy(trainer.policy.model)
    pushes = []
    for _, added, model in record_updates(trainer, "anchors:weight=2,floor=0.1,row_share=0.25"):
        assert sorted(added.problem) == list(range(8, 16))
        for row in range(8):
            problem = problems(FIRST)[added.problem[row] - 8]
            tokens = (problem.prompt, *problem.answers)
            assert tuple(added.responses[row, :2]) == tokens[1]
            ratio = (plain_log_probs(model, *tokens) - plain_log_probs(start, *tokens)).exp().detach().numpy()
            assert added.advantages[row] == pytest.approx([*2 * UNIT * ((1 - ratio).clip(0) + 0.1), 0, 0], abs=1e-3)
            pushes += (1 - ratio).tolist()
    assert min(pushes) < 0 < 0.1 < max(pushes)


def test_transcripts_are_pushed_by_what_they_have_lost_and_no_more(trainer_with, problems):
    trainer = trainer_with(steps=4)
    start = copy.deepcopy(trainer.policy.model)
    _, added, model = record_updates(trainer, "transcripts:weight=2,row_share=0.25")[-1]
    assert len(added.problem) > 0
    for key, advantages in zip(added.problem, added.advantages, strict=True):
        problem = problems(FIRST)[key - 8]
        tokens = (problem.prompt, *problem.answers)
        ratio = (plain_log_probs(model, *tokens) - plain_log_probs(start, *tokens)).exp().detach().numpy()
        assert advantages == pytest.approx([*2 * UNIT * (1 - ratio).clip(0), 0, 0], abs=1e-3)


def test_rehearsal_pushes_every_token_alike(trainer_with):
    for _, added, _ in record_updates(trainer_with(), "rehearsal:weight=0.5,row_share=0.25"):
        assert added.advantages == pytest.approx(np.tile([0.5 * UNIT, 0.5 * UNIT, 0, 0], (8, 1)), abs=1e-4)


def test_a_response_that_hit_the_limit_is_never_replayed(trainer_with):
    updates = record_updates(trainer_with(response_limit=2), "rehearsal")
    assert all(batch.rewards.any() and not len(added.problem) for batch, added, _ in updates)


@pytest.mark.parametrize("task", TASKS)
def test_problems_are_distinct_and_their_answers_right(taught, task):
    split = draw_split(task, taught.tokenizer, training=96, held_out=64, seed=0)
    problems = split.training + split.held_out
    assert len({problem.prompt for problem in problems}) == 160
    for problem in problems:
        (answer,) = problem.answers
        lines = "".join(taught.tokenizer.convert_ids_to_tokens(problem.prompt + answer)).splitlines()
        assert len(set(lines)) == 2
        assert all(eval(line.replace("=", "==")) for line in lines)
        assert len(answer) < PAIRS["products_sums"].first_recipe.response_limit


@pytest.fixture
def bench(cli, tiny_model, tmp_path):
    """Later flags override these."""
    small = ["--model_dir", tiny_model, "--pairs", "products_sums", "--seeds", 0, "--steps", 2]
    return lambda *flags: cli("stages", *small, "--output", tmp_path / "stages.json", *flags)


def test_every_method_starts_from_one_stage_1_and_only_the_results_are_left(cli, policies, tmp_path):
    path = tmp_path / "stages.json"
    status, printed, _ = cli("stages", "--pairs", "chain", "--seeds", 0, "--steps", 2, "--output", path)
    results = read_results(path, "stages")
    assert status == 0 and list(tmp_path.iterdir()) == [path]
    assert [run["method"] for run in results["runs"]] == NAMES
    (first_stage,) = results["first_stages"]
    assert {run["curve"][0]["first"] for run in results["runs"]} == {first_stage["curve"][-1]["first"]}
    assert {run["costs"]["rollouts"] for run in results["runs"]} == {2 * 32 * 8}
    assert outcome_table(results, "chain").as_markdown() in printed


def test_a_run_measures_only_what_its_work_folder_lacks(bench, tmp_path, monkeypatch):
    def measured(*flags):
        status, _, announced = bench("--work", tmp_path / "work", *flags)
        assert status == 0
        return [line.partition(": ")[2].strip() for line in announced.splitlines() if "seed 0" in line]

    assert measured("--methods", "grpo") == ["stage 1", "stage 2, grpo"]
    assert measured("--methods", "grpo", "kl") == ["stage 2, kl {'coefficient': 0.1}"]
    assert measured("--methods", "kl", "kl:coefficient=1") == ["stage 2, kl {'coefficient': 1}"]
    arms = stage_arms(read_results(tmp_path / "stages.json", "stages"), "products_sums")
    assert [arm.label for arm in arms] == ["kl:coefficient=0.1", "kl:coefficient=1"]
    assert measured("--methods", "grpo", "--lr", 1e-3) == ["stage 1", "stage 2, grpo"]
    assert not stale_records(read_results(tmp_path / "stages.json", "stages"))
    monkeypatch.setattr("benchmarks.stages.run.fingerprint", lambda method: 0.0)
    assert measured("--methods", "grpo") == ["stage 1", "stage 2, grpo"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pairs", "sums"], "There is no pair 'sums'"),
        (["--pairs", "chain"], "Leave out --model_dir"),
        (["--methods", "ppo"], "There is no method 'ppo'"),
        (["--methods", "kl:weight=1"], "It has: coefficient"),
        (["--methods", "anchors:weight=nan"], "weight must be a number of at least 0"),
        (["--methods", "anchors:weight=0"], "weight must be a number above 0"),
        (["--methods", "mixing:share=0.01"], "one stage gets none"),
        (["--methods", "mixing:share=0.99"], "one stage gets none"),
        (["--methods", "kl", "kl:coefficient=0.1"], "names kl twice"),
        (["--seeds", -1], "--seeds must be"),
        (["--steps", 0], "--steps must be"),
        (["--model_dir", "./absent"], "does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, tmp_path, flags, message):
    status, _, error = bench(*flags)
    assert status == 2 and message in error
    assert not list(tmp_path.iterdir())
