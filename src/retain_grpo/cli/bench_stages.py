"""`retain-grpo bench stages` and `training-stages`."""

import argparse
import shutil
from pathlib import Path
from typing import Any

from retain_grpo.core.settings import non_negative, whole_number
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable, write_json


def add_to(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("stages", help="how much of one stage of GRPO survives the next (SmolLM2, on a CPU)")
    add = parser.add_argument
    add("--pairs", nargs="+", default=[], help="products_sums or sums_differences (default: both)")
    add(
        "--methods",
        nargs="+",
        default=[],
        help="grpo, mixing, kl, rehearsal or anchors (default: all). With settings: anchors:weight=3.2,floor=0.1",
    )
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--steps", type=int, help="of each stage (default: as in the docs)")
    add("--lr", type=float, help="of both stages (default: as in the docs)")
    add("--model_dir", help="a hub name or a folder (default: SmolLM2-135M-Instruct)")
    add("--work", type=Path, metavar="FOLDER", help="keep the runs here, to add methods or seeds later")
    add("--output", type=Path, required=True, metavar="FILE")
    parser.set_defaults(run=_stages)

    parser = benchmarks.add_parser("training-stages", help="products, then sums, through main_ppo itself (Linux)")
    add = parser.add_argument
    add("--methods", nargs="+", default=[], help="grpo or protect_files (default: both)")
    add("--seed", type=int, default=0)
    add("--lr", type=float, help="of both stages (default: as in the docs)")
    add("--output", type=Path, required=True, metavar="FILE")
    parser.set_defaults(run=_training_stages)


def _stages(args: argparse.Namespace) -> None:
    work = args.work or args.output.with_name(f".{args.output.name}.work")
    seeds = [whole_number("--seeds", seed, 0) for seed in dict.fromkeys(args.seeds)]
    changes: dict[str, Any] = {}
    if args.steps is not None:
        changes["steps"] = whole_number("--steps", args.steps, 1)
    if args.lr is not None:
        changes["lr"] = non_negative("--lr", args.lr)
    check_writable(args.output)

    from retain_grpo.bench.stages import tables as summary
    from retain_grpo.bench.stages.methods import DEFAULT_SETTINGS, Method
    from retain_grpo.bench.stages.run import MODEL, Benchmark
    from retain_grpo.bench.stages.stage import Recipe
    from retain_grpo.bench.stages.tasks import PAIRS

    pairs = list(dict.fromkeys(args.pairs or PAIRS))
    for pair in pairs:
        if pair not in PAIRS:
            raise RetainError(f"There is no pair {pair!r}. Choose from {', '.join(PAIRS)}.")
    methods = [Method.parse(text) for text in args.methods or DEFAULT_SETTINGS]
    for position, method in enumerate(methods):
        if method in methods[:position]:
            raise RetainError(f"--methods names {method.name} twice with the same settings.")

    results = Benchmark(work, args.model_dir or MODEL, Recipe(**changes)).results(pairs, methods, seeds)
    write_json(args.output, results, indent=None)
    if not args.work:
        shutil.rmtree(work)  # it was only there to resume from
    for pair in pairs:
        tables = (summary.outcome_table(results, pair), summary.cost_table(results, pair))
        print(pair, *(table.as_markdown() for table in tables), sep="\n\n", end="\n\n")


def _training_stages(args: argparse.Namespace) -> None:
    seed = whole_number("--seed", args.seed, 0)
    changes: dict[str, Any] = {} if args.lr is None else {"lr": non_negative("--lr", args.lr)}
    check_writable(args.output)

    from retain_grpo.bench.stages.tables import outcome_table
    from retain_grpo.bench.training.two_stages import PAIR, Recipe, run_through_main_ppo

    work = args.output.with_name(f".{args.output.name}.work")
    results = run_through_main_ppo(args.methods, seed, Recipe(**changes), work)
    write_json(args.output, results, indent=None)
    print(outcome_table(results, PAIR).as_markdown())
