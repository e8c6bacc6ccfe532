"""`python -m benchmarks BENCHMARK`: the flags of each benchmark, and its start."""

import argparse
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from retain_grpo.cli.main import Parser, run_command
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable
from retain_grpo.util.table import Table

_LOWEST = {"seeds": 0, "seed": 0, "lr": 0, "epochs": 2, "steps": 1, "jobs": 1, "prompts": 1}
_SETTINGS = "With settings: NAME:KEY=VALUE,KEY=VALUE"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the benchmark that `arguments` name, by default those of the process, and return its exit status."""
    parser = Parser(prog="python -m benchmarks", description="The benchmarks that the docs' figures come from.")
    _add_benchmarks(parser.add_subparsers(required=True, metavar="BENCHMARK"))
    return run_command(parser.parse_args(arguments))


def _add_benchmarks(benchmarks: Any) -> None:
    def benchmark(name: str, run: Callable[[argparse.Namespace], None], about: str, needs_output: bool = True) -> Any:
        parser = benchmarks.add_parser(name, help=about, description=about)
        parser.add_argument("--output", type=Path, required=needs_output, metavar="FILE")
        parser.set_defaults(run=_checked_run, benchmark=run)
        return parser.add_argument

    add = benchmark("retention", _retention, "methods compared within a run, in a small in-process trainer")
    add("--task", default="addition", help="chain, guessable_chain, path and others; a wrong name lists them")
    add("--methods", nargs="+", default=[], help=f"default: all. {_SETTINGS}")
    add("--seeds", nargs="+", type=int, default=list(range(8)))
    add("--lr", nargs="+", type=float, default=[], help="default: each method's tuned rate")
    add("--epochs", type=int, help="the rollout budget, in passes over the task's own prompts at n = 8")
    add("--prompts", type=int, metavar="N", help="train on so many prompts with the same rollouts, so in fewer epochs")
    add("--n", type=int, help="rollouts a prompt (default: 2 for retain_grpo, else 8); a step's rollouts stay the same")
    add("--brief", action="store_true", help="measure only the last held-out pass@1, as a search needs")
    add("--resume", action="store_true", help="keep the runs in --output, and measure only the missing or stale")
    add("--policies", type=Path, metavar="FOLDER", help="keep pretrained policies for later commands")
    _add_machine_flags(add)

    add = benchmark("stages", _stages, "how much of one stage of GRPO survives the next, in the same trainer")
    add("--pairs", nargs="+", default=["products_sums", "sums_differences"], help="those two (the default), or chain")
    add("--methods", nargs="+", default=[], help=f"default: all; a wrong name lists them. {_SETTINGS}")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--steps", type=int, help="of each stage (default: as in the docs)")
    add("--lr", type=float, help="of both stages (default: as in the docs)")
    add("--model_dir", help="a hub name or a folder (default: SmolLM2-135M-Instruct)")
    add("--work", type=Path, metavar="FOLDER", help="keep the runs here, to add methods or seeds later")
    _add_machine_flags(add)

    add = benchmark("training", _training, "grpo, our estimators and the presets through main_ppo (Linux)")
    add("--task", default="addition", help="addition, chain or path (tiny models), or products (SmolLM2-135M-Instruct)")
    add("--methods", nargs="+", default=[], help="default: all")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--epochs", type=int, help="the rollout budget, in passes over the data")
    add("--lr", nargs="+", type=float, default=[], help="default: the task's own")

    add = benchmark("record", _record, "what the memory would have known in a real run", needs_output=False)
    add("record", type=Path, metavar="FILE", help="JSON that maps each prompt to its pass rate at each visit")
    add("--n", type=int, default=8, help="that run's rollouts a prompt (default: 8)")

    add = benchmark("gradients", _gradients, "the noise of each estimator's gradient, on SmolLM2", needs_output=False)
    add("--tasks", nargs="+", default=["products", "sums"], choices=("products", "sums", "differences"))
    add("--seed", type=int, default=0)

    benchmark("baseline", _baseline, "the baseline's error, bias and false mastery, by simulation", needs_output=False)

    add = benchmark("speed", _speed, "our costs, as ratios to peers in the same run", needs_output=False)
    add("--only", nargs="+", default=[], help="some of: storage, skipping, skipping_kl")

    add = benchmark("report", _report, "the falls that the report finds, and its cost (Linux)", needs_output=False)
    add(
        "--only",
        nargs="+",
        default=[],
        help="some of: falls, estimates, trained, history, history_in_pairs, dumps, table",
    )
    add("--policies", type=Path, metavar="FOLDER", help="keep the pretrained policies of `trained`")
    add("--prompts", type=int, default=200_000, help="of the large run, whose dumps take 2 GB in TMPDIR")
    add("--epochs", type=int, default=20)


def _add_machine_flags(add: Callable[..., object]) -> None:
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--jobs", type=int, default=1, help="processes")


def _checked_run(args: argparse.Namespace) -> None:
    for name, lowest in _LOWEST.items():
        given = getattr(args, name, None)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and not lowest <= value < math.inf:
                raise RetainError(f"--{name} must be at least {lowest}, not {value}.")
    if args.output:
        check_writable(args.output, inputs=[args.record] if "record" in args else [])
    args.benchmark(args)


def _finish(args: argparse.Namespace, benchmark: str, results: dict[str, Any], tables: Iterable[Table]) -> None:
    from benchmarks.common.results import write_results

    if args.output:
        write_results(args.output, benchmark, results)
    print("\n\n".join(table.as_markdown() for table in tables if table.rows))


def _retention(args: argparse.Namespace) -> None:
    from benchmarks.common.arms import arms_of, baseline_of
    from benchmarks.common.device import check_device
    from benchmarks.retention.catalogue import TASKS
    from benchmarks.retention.run import Retention
    from benchmarks.retention.tables import accuracy_table, cost_table

    if args.task not in TASKS:
        raise RetainError(f"Unknown task {args.task!r}. Choose from {', '.join(TASKS)}.")
    if args.n not in (None, 1, 2, 4, 8, 16):
        raise RetainError(f"--n must be one of 1, 2, 4, 8, 16, not {args.n}.")
    if args.policies:
        check_writable(args.policies / "policy.pt")
    check_device(args.device)
    epochs = args.epochs or TASKS[args.task].epochs
    retention = Retention(args.task, epochs, args.device, args.policies, args.prompts, args.brief)
    plan = retention.plan(args.methods, args.seeds, args.lr, args.n)
    arms = arms_of(retention.run(plan, args.output, args.jobs, args.resume))
    baseline = baseline_of(arms, "heldout_pass_at_1")
    print("\n\n".join(table(arms, baseline).as_markdown() for table in (accuracy_table, cost_table)))


def _stages(args: argparse.Namespace) -> None:
    from benchmarks.common.device import check_device
    from benchmarks.common.methods import parse_methods
    from benchmarks.stages.methods import METHODS
    from benchmarks.stages.pairs import PAIRS
    from benchmarks.stages.run import BENCHMARK, Stages
    from benchmarks.stages.tables import cost_table, outcome_table

    pairs = list(dict.fromkeys(args.pairs))
    for pair in pairs:
        if pair not in PAIRS:
            raise RetainError(f"There is no pair {pair!r}. Choose from {', '.join(PAIRS)}.")
    if args.model_dir and not any(PAIRS[pair].uses_pretrained_model for pair in pairs):
        raise RetainError("The pair chain pretrains a policy of its own. Leave out --model_dir.")
    check_device(args.device)
    methods = parse_methods(args.methods, METHODS) or METHODS
    changes = {name: getattr(args, name) for name in ("steps", "lr") if getattr(args, name) is not None}
    work = args.work or args.output.with_name(f".{args.output.name}.work")
    stages = Stages(work, args.model_dir or Stages.model, args.device, changes)
    results = stages.results(pairs, methods, list(dict.fromkeys(args.seeds)), args.jobs)
    _finish(args, BENCHMARK, results, (table(results, pair) for pair in pairs for table in (outcome_table, cost_table)))
    if not args.work:
        shutil.rmtree(work)  # it was only there to resume from


def _training(args: argparse.Namespace) -> None:
    from benchmarks.training.one_stage import BENCHMARK, run_training, training_table

    results = run_training(args.task, args.methods, args.seeds, args.epochs, args.lr)
    _finish(args, BENCHMARK, results, [training_table(results["runs"])])


def _record(args: argparse.Namespace) -> None:
    from benchmarks.common.stamps import stamp
    from benchmarks.record import BENCHMARK, fingerprint, read_record, record_table, run_record

    if args.n < 2 or args.n % 2:
        raise RetainError(f"--n must be an even number of at least 2, to cut groups into pairs, not {args.n}.")
    results = run_record(read_record(args.record, args.n), args.n) | stamp(fingerprint())
    _finish(args, BENCHMARK, results, [record_table(results)])


def _gradients(args: argparse.Namespace) -> None:
    from benchmarks.gradients import BENCHMARK, gradients_table, run_gradients

    pools = [run_gradients(task, args.seed) for task in args.tasks]
    _finish(args, BENCHMARK, {"pools": pools}, [gradients_table(pools)])


def _baseline(args: argparse.Namespace) -> None:
    from benchmarks.baseline import BENCHMARK, baseline_table, fingerprint, run_baseline
    from benchmarks.common.stamps import stamp

    results = run_baseline() | stamp(fingerprint())
    _finish(args, BENCHMARK, results, [baseline_table(results)])


def _speed(args: argparse.Namespace) -> None:
    from benchmarks.speed.run import BENCHMARK, run_speed, speed_table

    results = run_speed(args.only)
    _finish(args, BENCHMARK, results, [speed_table(results)])


def _report(args: argparse.Namespace) -> None:
    from benchmarks.report.estimates import estimates_table
    from benchmarks.report.run import BENCHMARK, costs_table, falls_table, run_report

    results = run_report(args.only, args.prompts, args.epochs, args.policies)
    tables = [falls_table(results["falls"]), estimates_table(results["estimates"]), costs_table(results["costs"])]
    _finish(args, BENCHMARK, results, tables)
