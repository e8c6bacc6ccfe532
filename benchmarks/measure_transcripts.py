"""Measures how far GRPO on sums moves SmolLM2's chat, with transcripts protected and without.

python -m benchmarks.measure_transcripts --output benchmarks/results/transcripts.json

The chats are the starting model's own replies, up to their first line break. So the rise in their loss estimates the KL
divergence from that model. The held-out chats ask other questions, about other topics, than the protected ones.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.arms import arms_of, gain_in, mean_of, points, table_of
from benchmarks.common.device import prepare_device
from benchmarks.common.methods import Method, method_of, parse_methods
from benchmarks.common.policy import Policy, response_mask
from benchmarks.common.pretrained import load_policy, load_tokenizer
from benchmarks.common.probe import fingerprint_of_run, probe
from benchmarks.common.problems import Problem, ProblemSet
from benchmarks.common.recipe import Recipe
from benchmarks.common.results import Record, write_results
from benchmarks.common.stamps import bears, stamp
from benchmarks.common.trainer import Trainer
from benchmarks.stages.methods import METHODS
from benchmarks.tasks.one_shot import SMOL, draw_split
from retain_grpo.util.table import Table

BENCHMARK = "transcripts"
RATES = (1e-4, 2e-4, 4e-4)  # far above that of the benchmark `stages`, so that a short stage does harm
RECIPE = Recipe(96, 64, steps=16, batch_prompts=12, lr=0.0, response_limit=20, curve_every=16)
QUESTIONS = {
    "protected": list(
        product(
            ("Tell me about {}.", "Why do people like {}?", "Write a sentence on {}.", "How do I learn about {}?"),
            ("rivers", "jazz", "bread", "chess", "trains", "gardens"),
        )
    ),
    "held_out": list(
        product(
            ("Describe {} to a child.", "What is hard about {}?", "Give me a fact on {}.", "Is {} useful?"),
            ("sleep", "painting", "winter", "history", "swimming", "coffee"),
        )
    ),
}


def own_chats(policy: Policy, questions: Sequence[tuple[str, str]], seed: int) -> list[Problem]:
    """Each (form, topic) as a chat, with one reply that `policy` samples as its answer."""
    tokenizer = load_tokenizer(SMOL)
    prompts = []
    for form, topic in questions:
        chat = [{"role": "user", "content": form.format(topic)}]
        prompts.append(tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)))
    unanswered = ProblemSet([Problem(prompt, [(policy.end,)]) for prompt in prompts], policy.end, RECIPE.response_limit)
    replies = unanswered.sample(policy, np.arange(len(prompts)), np.random.default_rng(seed))
    return [Problem(prompt, [tuple(reply.tolist())]) for prompt, reply in zip(prompts, replies, strict=True)]


def loss_on(chats: Sequence[Problem], policy: Policy) -> float:
    """In nats a token of the replies."""
    rows = ProblemSet(chats, policy.end)
    return float(-policy.score(rows.prompts, rows.answers).sum() / response_mask(rows.answers, policy.end).sum())


def measure(seed: int, lr: float, methods: Sequence[Method]) -> list[Record]:
    """A run for each method, all from the same chats and sums."""
    start = load_policy(SMOL, torch.float32)
    chats = {name: own_chats(start, questions, seed) for name, questions in QUESTIONS.items()}
    before = {name: loss_on(each, start) for name, each in chats.items()}
    sums = draw_split("sums", load_tokenizer(SMOL), RECIPE.training_prompts, RECIPE.held_out_prompts, seed)
    runs = []
    for method in methods:
        policy = load_policy(SMOL, torch.float32)
        watched = {"sums": ProblemSet(sums.held_out, policy.end)}
        trainer = Trainer(policy, replace(RECIPE, lr=lr), seed, sums.training, watched, earlier=chats["protected"])
        trainer.run(method)
        first, last = (float(each.pass_rates["sums"].mean()) for each in trainer.snapshots)
        run = {"method": method.name, "settings": dict(method.settings), "seed": seed, "lr": lr}
        run |= stamp(fingerprint(method))
        rises = {name: loss_on(each, policy) - before[name] for name, each in chats.items()}
        runs.append(run | {"loss_before": before, "loss_rise": rises, "sums_before": first, "sums": last})
    return runs


def is_current(run: Record) -> bool:
    """Whether today's code computes what the code that measured this run did."""
    method = method_of(run, METHODS)
    return method is not None and bears(run, fingerprint(method))


@cache
def fingerprint(method: Method) -> float:
    """Of what the method learns. These runs record no costs."""
    return fingerprint_of_run(probe(method), with_costs=False)


def transcripts_table(runs: Sequence[Record]) -> Table:
    """Rises in the chats' loss are in hundredths of a nat a token. Sums are held-out pass@1."""

    def held_out(run: Record) -> float:
        return run["loss_rise"]["held_out"]

    columns = [
        ("Protected chats", lambda arm, _: points(arm.values(lambda run: run["loss_rise"]["protected"]))),
        ("Held-out chats", lambda arm, _: points(arm.values(held_out))),
        gain_in(held_out, "Against GRPO"),
        mean_of("Sums before", "sums_before"),
        mean_of("After", "sums"),
        gain_in("sums"),
    ]
    tables = []
    for lr in sorted({run["lr"] for run in runs}):
        arms = arms_of([run for run in runs if run["lr"] == lr])
        tables.append(table_of(arms, arms[0], columns))
    return Table(tables[0].header, [row for table in tables for row in table.rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.measure_transcripts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--lr", nargs="+", type=float, default=RATES)
    parser.add_argument("--output", type=Path, required=True, help="it is written again after each seed")
    args = parser.parse_args()
    prepare_device("cpu")
    runs = []
    for lr, seed in product(args.lr, args.seeds):
        runs += measure(seed, lr, parse_methods(["grpo", "transcripts"], METHODS))
        write_results(args.output, BENCHMARK, {"runs": runs})
    print(transcripts_table(runs).as_markdown())


if __name__ == "__main__":
    main()
