"""`retain-grpo eval` and `compare`."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.cli import flags
from retain_grpo.core.settings import whole_number
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError

if TYPE_CHECKING:
    from retain_grpo.evaluation.evaluate import Evaluator

_FDR = 0.05


def add_to(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure pass@k of a model, a run's checkpoints, or saved responses")
    parser.add_argument("--datasets", nargs="+", help="files, NAME=FILE, or math500 gsm8k aime2024 aime2025 amc")
    data_dir = os.environ.get("RETAIN_GRPO_DATA", "data")
    parser.add_argument("--data_dir", type=Path, default=data_dir, help="where those names resolve (default ./data)")
    parser.add_argument(
        "--generations", type=Path, metavar="PATH", help="grade a file of responses, or a folder of dumps"
    )
    parser.add_argument("--output", type=Path, metavar="PATH", help="default: evaluation.json, or the folder RUN/eval")
    parser.add_argument("--steps", nargs="+", default=[], help="of a run folder: numbers or `last` (default: all)")
    parser.add_argument("--base_model", help="with a run folder: the model that it started from, as step 0")
    parser.add_argument("--k", nargs="+", default=[], help="default: 1, 2, 4 and so on, up to n")
    parser.add_argument("--instruction", help="follows each bare question (default: asks for a boxed answer)")
    parser.add_argument("--skip_gold_check", action="store_true", help="go on though gold answers fail their grader")
    parser.add_argument("--response_column", metavar="PATH", help="default: responses, response, output and the like")
    parser.add_argument("--data_source", default="", help="for rows that have none, such as those of verl's dumps")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    flags.add_column_flags(parser)
    flags.add_generation_flags(parser, model_required=False)
    flags.add_grading_flags(parser, grader="math_verify")
    parser.set_defaults(run=_evaluate)

    parser = commands.add_parser("compare", help="what was learned and forgotten between evaluations")
    parser.add_argument("evaluations", nargs="+", type=Path, metavar="EVALUATION.json", help="earliest first")
    parser.add_argument("--fdr", type=float, default=_FDR, help=f"the false discovery rate (default {_FDR})")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.set_defaults(run=_compare)


def _evaluate(args: argparse.Namespace) -> None:
    from retain_grpo.evaluation.checkpoints import is_run
    from retain_grpo.evaluation.display import show_evaluation
    from retain_grpo.evaluation.evaluate import Evaluator

    if (args.model_dir or args.datasets) if args.generations else not (args.model_dir and args.datasets):
        raise RetainError("Give --model_dir and --datasets, or --generations alone.")
    if not all(k.isdecimal() and int(k) for k in flags.split_commas(args.k)):
        raise RetainError(f"--k takes whole numbers of at least 1, not {' '.join(args.k)}.")
    whole_run = bool(args.model_dir) and is_run(args.model_dir)
    if (args.steps or args.base_model) and not whole_run:
        raise RetainError("--steps and --base_model need --model_dir to be a run's folder, with global_step_<N> in it.")
    has_steps = whole_run or (args.generations and args.generations.is_dir())
    if has_steps and args.output and (args.output.suffix == ".json" or args.output.is_file()):
        raise RetainError(f"Each step gives a result of its own, so --output must be a folder, not {args.output}.")
    with redirect_stdout(sys.stderr), flags.grading_pool(args) as pool:
        evaluator = Evaluator(
            pool, list(map(int, flags.split_commas(args.k))), not args.skip_gold_check, args.overwrite
        )
        results = _of_saved(args, evaluator) if args.generations else _of_models(args, evaluator, whole_run)
    if has_steps:
        _finish_steps(results, args.json)
    elif args.json:
        print(json.dumps(results, indent=1))
    else:
        show_evaluation(results)


def _of_saved(args: argparse.Namespace, evaluator: "Evaluator") -> dict[Any, Any]:
    """The result of a file of responses, or the results by step of a folder of dumps."""
    from retain_grpo.evaluation.dump_steps import evaluate_dumps
    from retain_grpo.evaluation.rollouts import GenerationSettings
    from retain_grpo.evaluation.saved import SavedResponses

    unset = {"n": args.n, "trust_remote_code": False}
    idle = [field.name for field in fields(GenerationSettings) if getattr(args, field.name) != unset.get(field.name)]
    if idle:
        warn(f"With --generations nothing is sampled, so these do nothing: {', '.join(f'--{name}' for name in idle)}.")
    n = None if args.n is None else whole_number("--n", args.n, 1)

    def open_saved(path: Path, name: str) -> SavedResponses:
        columns = flags.column_settings(args)
        return SavedResponses(path, name, columns, n, args.data_source, evaluator.pool.grader.is_ours)

    if args.generations.is_dir():
        return evaluate_dumps(args.generations, open_saved, evaluator, args.output)
    return evaluator.of_saved(open_saved(args.generations, args.generations.stem), args.output)


def _of_models(args: argparse.Namespace, evaluator: "Evaluator", whole_run: bool) -> dict[Any, Any]:
    """The result of one model, or the results by step of a run's checkpoints."""
    from retain_grpo.evaluation.checkpoints import choose_checkpoints, evaluate_checkpoints
    from retain_grpo.tables.datasets import read_datasets

    if args.response_column is not None:
        raise RetainError("--response_column goes with --generations.")
    settings = flags.generation_settings(args)
    names = flags.split_commas(args.datasets)
    columns = flags.column_settings(args)
    datasets = read_datasets(names, args.data_dir, columns, args.data_source, evaluator.pool.grader.is_ours)
    if not whole_run:
        return evaluator.of_model(settings, datasets, args.output or Path("evaluation.json"))
    run = Path(args.model_dir).expanduser()
    checkpoints = choose_checkpoints(run, flags.split_commas(args.steps), args.base_model, args.output)
    return evaluate_checkpoints(checkpoints, settings, datasets, evaluator)


def _finish_steps(by_step: dict[int, dict[str, Any]], as_json: bool) -> None:
    """Print each step's result, and their comparison if they have problems in common, as training's steps may not."""
    from retain_grpo.evaluation.compare import compare
    from retain_grpo.evaluation.display import show_comparison, show_steps

    comparison = None
    try:
        if len(by_step) > 1:
            comparison = compare([f"step_{step}" for step in by_step], list(by_step.values()), _FDR)
    except RetainError as error:
        warn(f"The steps are not compared. {error}")
    if as_json:
        print(json.dumps({"steps": by_step, "comparison": comparison}, indent=1))
        return
    show_steps(by_step)
    if comparison:
        show_comparison(comparison)


def _compare(args: argparse.Namespace) -> None:
    from retain_grpo.evaluation.compare import compare
    from retain_grpo.evaluation.display import show_comparison
    from retain_grpo.runs.evaluation_file import read_evaluation

    results = compare(_labels(args.evaluations), list(map(read_evaluation, args.evaluations)), args.fdr)
    if args.json:
        print(json.dumps(results, indent=1))
    else:
        show_comparison(results)


def _labels(paths: list[Path]) -> list[str]:
    """What tells the files apart: their paths, without the folders that they share and without `.json`."""
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    return [str(path.absolute().relative_to(shared)).removesuffix(".json") for path in paths]
