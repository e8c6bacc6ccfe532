"""`retain-grpo eval` and `compare`."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from retain_grpo.cli import flags
from retain_grpo.core.settings import whole_number
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable
from retain_grpo.util.table import Table, printable

_LISTED_PROBLEMS = 10
_MAX_TOKENS = 2048
_FDR = 0.05


def add_to(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure pass@k of a model, a run's checkpoints, or saved responses")
    parser.add_argument("--datasets", nargs="+", help="files, NAME=FILE, or math500 gsm8k aime2024 aime2025 amc")
    data_dir = os.environ.get("RETAIN_GRPO_DATA", "data")
    parser.add_argument("--data_dir", type=Path, default=data_dir, help="where those names resolve (default ./data)")
    parser.add_argument("--generations", type=Path, metavar="FILE", help="grade these saved responses, with no model")
    parser.add_argument("--output", type=Path, metavar="PATH", help="default: evaluation.json, or the folder RUN/eval")
    parser.add_argument("--steps", nargs="+", default=[], help="of a run folder: numbers or `last` (default: all)")
    parser.add_argument("--base_model", help="with a run folder: the model that it started from, as step 0")
    parser.add_argument("--k", nargs="+", default=[], help="default: 1, 2, 4 and so on, up to n")
    parser.add_argument("--instruction", help="follows each bare question (default: asks for a boxed answer)")
    parser.add_argument("--skip_gold_check", action="store_true", help="go on though gold answers fail their grader")
    parser.add_argument("--response_column", metavar="PATH", help="default: responses, response, output and the like")
    parser.add_argument("--data_source", default="", help="for rows that have none, such as those of verl's dumps")
    flags.add_column_flags(parser)
    flags.add_generation_flags(parser, max_tokens=_MAX_TOKENS, model_required=False)
    flags.add_grading_flags(parser, grader="math_verify")
    parser.set_defaults(run=_evaluate)

    parser = commands.add_parser("compare", help="what was learned and forgotten between evaluations")
    parser.add_argument("evaluations", nargs="+", type=Path, metavar="EVALUATION.json", help="earliest first")
    parser.add_argument("--fdr", type=float, default=_FDR, help=f"the false discovery rate (default {_FDR})")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_compare)


def _evaluate(args: argparse.Namespace) -> None:
    from retain_grpo.evaluation.checkpoints import is_run

    if (args.model_dir or args.datasets) if args.generations else not (args.model_dir and args.datasets):
        raise RetainError("Give --model_dir and --datasets, or --generations alone.")
    if not all(k.isdecimal() and int(k) for k in flags.split_commas(args.k)):
        raise RetainError(f"--k takes whole numbers of at least 1, not {' '.join(args.k)}.")
    whole_run = bool(args.model_dir) and is_run(args.model_dir)
    if (args.steps or args.base_model) and not whole_run:
        raise RetainError("--steps and --base_model need --model_dir to be a run's folder, with global_step_<N> in it.")
    ks = list(map(int, flags.split_commas(args.k)))
    if args.generations:
        _evaluate_saved(args, ks)
    else:
        _evaluate_models(args, ks, whole_run)


def _evaluate_saved(args: argparse.Namespace, ks: list[int]) -> None:
    from retain_grpo.evaluation.evaluate import Evaluator
    from retain_grpo.evaluation.rollouts import GenerationSettings
    from retain_grpo.evaluation.saved import SavedResponses

    unset = {"n": args.n, "max_tokens": _MAX_TOKENS, "trust_remote_code": False}
    idle = [field.name for field in fields(GenerationSettings) if getattr(args, field.name) != unset.get(field.name)]
    if idle:
        warn(f"With --generations nothing is sampled, so these do nothing: {', '.join(f'--{name}' for name in idle)}.")
    if args.output:
        check_writable(args.output, inputs=[args.generations])
    n = None if args.n is None else whole_number("--n", args.n, 1)
    with redirect_stdout(sys.stderr), flags.grading_pool(args) as pool:
        saved = SavedResponses(args.generations, flags.column_settings(args), n, args.data_source, pool.grader.is_ours)
        results = Evaluator(pool, ks, not args.skip_gold_check).of_saved(saved, args.output)
    for name, dataset in results["datasets"].items():
        _show_dataset(name, dataset)


def _evaluate_models(args: argparse.Namespace, ks: list[int], whole_run: bool) -> None:
    """Evaluate one model, or each checkpoint of a run."""
    from retain_grpo.evaluation.checkpoints import choose_checkpoints, evaluate_checkpoints
    from retain_grpo.evaluation.compare import compare
    from retain_grpo.evaluation.evaluate import Evaluator
    from retain_grpo.tables.datasets import read_datasets

    if args.response_column is not None:
        raise RetainError("--response_column goes with --generations.")
    settings = flags.generation_settings(args)
    names = flags.split_commas(args.datasets)
    with redirect_stdout(sys.stderr), flags.grading_pool(args) as pool:
        datasets = read_datasets(
            names, args.data_dir, flags.column_settings(args), args.data_source, pool.grader.is_ours
        )
        evaluator = Evaluator(pool, ks, not args.skip_gold_check)
        if whole_run:
            run = Path(args.model_dir).expanduser()
            checkpoints = choose_checkpoints(run, flags.split_commas(args.steps), args.base_model, args.output)
            by_step = evaluate_checkpoints(checkpoints, settings, datasets, evaluator)
        else:
            results = evaluator.of_model(settings, datasets, args.output or Path("evaluation.json"))
    for name in datasets.problems:
        if whole_run:
            _show_steps(name, {step: each["datasets"][name] for step, each in by_step.items()})
        else:
            _show_dataset(name, results["datasets"][name])
    if whole_run and len(checkpoints) > 1:
        _show_comparison(compare([checkpoint.result for checkpoint in checkpoints], _FDR))


def _show_steps(name: str, by_step: dict[int, dict[str, Any]]) -> None:
    first = next(iter(by_step.values()))
    print(f"{printable(name)}: {first['n_problems']} problems")
    rows = []
    for step, dataset in by_step.items():
        counts = dataset["responses"]
        rates = (f"{rate:.3f}" for rate in dataset["pass_at_k"].values())
        failures = counts["timeouts"] + counts["grader_errors"]
        rows.append([str(step), *rates, f"{counts['no_answer'] / counts['total']:.1%}", str(failures)])
    print(Table(["step", *first["pass_at_k"], "no answer", "not graded"], rows).as_markdown(), end="\n\n")


def _show_dataset(name: str, dataset: dict[str, Any]) -> None:
    extremes = f"{dataset['never_correct']} never and {dataset['always_correct']} always right"
    print(f"{printable(name)}: {dataset['n_problems']} problems, {extremes}")
    columns = (dataset[column].values() for column in ("pass_at_k", "pass_at_k_interval", "majority_at_k"))
    rows = [
        [label.removeprefix("pass@"), f"{rate:.3f}", f"{low:.3f} to {high:.3f}", f"{majority:.3f}"]
        for label, rate, (low, high), majority in zip(dataset["pass_at_k"], *columns, strict=True)
    ]
    print(Table(["k", "pass@k", "95% interval", "majority@k"], rows).as_markdown())
    counts = dataset["responses"]
    unit, length = next(iter(dataset["response_length"].items()))
    kinds = ("right", "wrong", "truncated", "timeouts", "grader_errors")
    outcomes = ", ".join(f"{counts[kind]} {kind.replace('_', ' ')}" for kind in kinds)
    print(f"Responses: {outcomes}. Length in {unit}: mean {length['mean']:.0f}, longest {length['max']}.")
    print(
        f"No answer to extract: {counts['no_answer'] / counts['total']:.1%} of responses. "
        f"Gold answers compared as text: {len(dataset['golds_compared_as_text'])}.\n"
    )


def _compare(args: argparse.Namespace) -> None:
    from retain_grpo.evaluation.compare import compare

    results = compare(args.evaluations, args.fdr)
    if args.json:
        print(json.dumps(results, indent=1))
    else:
        _show_comparison(results)


def _show_comparison(results: dict[str, Any]) -> None:
    for name, dataset in results["datasets"].items():
        print(f"{printable(name)}: {dataset['n_problems']} problems, first against last")
        rows = []
        for label, k in dataset["pass_at_k"].items():
            interval = " to ".join(f"{end:+.3f}" for end in k["interval"] or [])
            rows.append([label, f"{k['before']:.3f}", f"{k['after']:.3f}", f"{k['change']:+.3f}", interval])
        print(Table(["", "before", "after", "change", "95% interval"], rows).as_markdown())
        for kind, verb in (("forgotten", "fell"), ("learned", "rose")):
            noise = f"noise alone would give {dataset[f'raw_{kind}_by_noise']:.1f}"
            print(f"{kind.capitalize()}: {dataset[kind]}. The rate of {dataset[f'raw_{kind}']} {verb}; {noise}.")
            for found in dataset[f"{kind}_problems"][:_LISTED_PROBLEMS]:
                counts = "{before[c]}/{before[n]} -> {after[c]}/{after[n]}".format(**found)
                print(f"  {counts}  {printable(found['problem'][:80])}")
        if len(dataset["successive"]) > 1:
            for path, step in zip(results["evaluations"][1:], dataset["successive"], strict=True):
                change = step["pass_at_k"]["pass@1"]["change"]
                print(f"To {path}: pass@1 {change:+.3f}, {step['learned']} learned, {step['forgotten']} forgotten.")
        print()
