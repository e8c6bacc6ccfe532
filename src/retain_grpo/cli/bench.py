"""`retain-grpo bench retention | training | stages | training-stages | baseline | speed | report`."""

import argparse
from pathlib import Path
from typing import Any

from retain_grpo.cli import bench_stages
from retain_grpo.util.files import check_writable, write_json


def add_to(commands: Any) -> None:
    benchmarks = commands.add_parser("bench", help="run a benchmark").add_subparsers(required=True, metavar="BENCHMARK")

    parser = benchmarks.add_parser("retention", help="methods compared in a small in-process loop")
    _add_comparison_flags(parser, "addition, long_addition, many_answers or two_phase", seeds=8)
    parser.add_argument("--lr", nargs="+", type=float, default=[], help="default: each method's tuned rate")
    parser.add_argument("--epochs", type=int, default=40, help="the rollout budget, in passes over the data")
    parser.add_argument("--n", type=int, default=8, help="rollouts a prompt; a step has 256 rollouts whatever it is")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--resume", action="store_true", help="keep the runs in --output, and add the missing ones")
    parser.add_argument("--policies", type=Path, metavar="FOLDER", help="keep pretrained policies for later commands")
    parser.set_defaults(run=_retention)

    parser = benchmarks.add_parser("training", help="grpo, ema_grpo and the presets through main_ppo (Linux)")
    _add_comparison_flags(parser, "addition (a tiny model) or products (SmolLM2-135M-Instruct)", seeds=3)
    parser.add_argument("--epochs", type=int, help="the rollout budget, in passes over the data")
    parser.add_argument("--lr", nargs="+", type=float, default=[], help="default: each method's tuned rate")
    parser.set_defaults(run=_training)

    parser = benchmarks.add_parser("baseline", help="the baseline's error, bias and false mastery, by simulation")
    parser.add_argument("--output", type=Path, metavar="FILE")
    parser.set_defaults(run=_baseline)

    parser = benchmarks.add_parser("speed", help="our costs, as ratios to peers in the same run")
    parser.add_argument("--only", nargs="+", default=[], help="some of its parts; a wrong name lists them")
    parser.add_argument("--earlier_source", type=Path, metavar="DIR", help="an earlier commit's src, as a peer")
    parser.add_argument("--output", type=Path, metavar="FILE")
    parser.set_defaults(run=_speed)
    bench_stages.add_to(benchmarks)

    parser = benchmarks.add_parser(
        "report", help="the falls that the report finds, and its cost on a large run (Linux)"
    )
    parser.add_argument("--only", nargs="+", default=[], help="some of: falls, history, dumps")
    parser.add_argument(
        "--prompts", type=int, default=200_000, help="of the large run, whose dumps take 8 GB in TMPDIR"
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--output", type=Path, metavar="FILE")
    parser.set_defaults(run=_report)


def _add_comparison_flags(parser: argparse.ArgumentParser, tasks: str, seeds: int) -> None:
    parser.add_argument("--task", default="addition", help=tasks)
    parser.add_argument("--methods", nargs="+", default=[], help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(seeds)))
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")


def _retention(args: argparse.Namespace) -> None:
    check_writable(args.output)
    from retain_grpo.bench.common.arms import arms_of, default_baseline
    from retain_grpo.bench.retention.run import RunOptions, plan_runs, run_retention
    from retain_grpo.bench.retention.tables import accuracy_table, cost_table

    plan = plan_runs(args.task, args.methods, args.seeds, args.lr, args.n)
    options = RunOptions(args.epochs, args.jobs, args.resume, args.policies)
    arms = arms_of(run_retention(plan, options, args.output))
    print("\n\n".join(table(arms, default_baseline(arms)).as_markdown() for table in (accuracy_table, cost_table)))


def _training(args: argparse.Namespace) -> None:
    check_writable(args.output)
    from retain_grpo.bench.training.one_stage import run_training, training_table

    work = args.output.with_name(f".{args.output.name}.work")
    results = run_training(args.task, args.methods, args.seeds, args.epochs, work, args.lr)
    write_json(args.output, results, indent=None)
    print(training_table(results["runs"]).as_markdown())


def _baseline(args: argparse.Namespace) -> None:
    from retain_grpo.bench.baseline import run_baseline
    from retain_grpo.bench.common.summary import baseline_table

    results = run_baseline()
    print(baseline_table(results).as_markdown())
    if args.output:
        write_json(args.output, results)


def _speed(args: argparse.Namespace) -> None:
    if args.output:
        check_writable(args.output)
    from retain_grpo.bench.common.summary import speed_table
    from retain_grpo.bench.speed.run import run_speed

    results = run_speed(args.only, args.earlier_source)
    if args.output:
        write_json(args.output, results)
    print(speed_table(results).as_markdown())


def _report(args: argparse.Namespace) -> None:
    if args.output:
        check_writable(args.output)
    from retain_grpo.bench.report.run import costs_table, falls_table, run_report

    results = run_report(args.only, args.prompts, args.epochs)
    if args.output:
        write_json(args.output, results)
    tables = (falls_table(results["falls"]), costs_table(results["costs"]))
    print("\n\n".join(table.as_markdown() for table in tables if table.rows))
