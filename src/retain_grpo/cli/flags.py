"""Flags that several commands share. Each `add_*_flags` has a function that turns its flags into settings."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retain_grpo.core.settings import parse_reward_range
from retain_grpo.core.success import SuccessRule
from retain_grpo.util.console import tell, warn
from retain_grpo.util.validation import validated

if TYPE_CHECKING:
    from retain_grpo.evaluation.rollouts import GenerationSettings
    from retain_grpo.grading.workers import GradingPool
    from retain_grpo.runs.dumps import Judging
    from retain_grpo.runs.table_columns import TableColumns
    from retain_grpo.tables.columns import ColumnSettings


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"expected a JSON object such as '{{\"name\": false}}', not {text!r}")


def split_commas(values: Sequence[str]) -> list[str]:
    """A flag's values, split at commas: `--k 1,4 8` is `--k 1 4 8`. A file with a comma in its name stays whole."""
    return [part for value in values for part in ([value] if Path(value).is_file() else value.split(",")) if part]


def add_template_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--chat_template", help="a Jinja template, or a file with one, in place of the tokenizer's")
    add("--chat_template_kwargs", type=_json_object, metavar="JSON", help="as data.apply_chat_template_kwargs")


def add_generation_flags(parser: argparse.ArgumentParser, model_required: bool) -> None:
    add = parser.add_argument
    add("--model_dir", required=model_required, help="a hub name, a folder, a LoRA adapter or a verl checkpoint")
    add("--n", type=int, help="samples of each prompt (default 8)")
    add("--max_tokens", type=int, help="the longest response (default: the run's own, or all that the context leaves)")
    add("--temperature", type=float, help="default 1")
    add("--top_p", type=float, help="default 1")
    add("--top_k", type=int, help="default -1, which is off")
    add("--seed", type=int, help="default 0. Giving one asks for --repeatable")
    add(
        "--repeatable",
        action=argparse.BooleanOptionalAction,
        help="seed each sample, so that a rerun draws the same ones. This turns vLLM's fast sampler off",
    )
    add("--batch_size", type=int, help="prompts between two saves (default 64)")
    add("--backend", choices=("auto", "vllm", "transformers"), help="auto: vLLM if it is installed and there is a GPU")
    add("--tp", type=int, help="vLLM's tensor-parallel size (default 1)")
    add("--gpu_mem", type=float, help="the share of GPU memory for vLLM (default 0.85)")
    add("--max_model_len", type=int, help="the context for prompt and response (default: the model's own)")
    add("--max_prompt_length", type=int, help="cut longer prompts from the left, as training does")
    add_template_flags(parser)
    add("--engine_kwargs", type=_json_object, metavar="JSON", help="for vllm.LLM, or for from_pretrained")
    add("--trust_remote_code", action="store_true")
    add("--overwrite", action="store_true", help="replace results and responses that were made with other settings")


def add_grading_flags(parser: argparse.ArgumentParser, grader: str) -> None:
    add = parser.add_argument
    add("--grader", choices=("math_verify", "verl"), default=grader, help=f"default {grader}")
    add("--reward_fn", metavar="FILE", help="grade with your own function, as reward.custom_reward_function.path")
    add("--reward_fn_name", default="compute_score", metavar="NAME")
    add("--reward_kwargs", type=_json_object, metavar="JSON", help="as reward.custom_reward_function.reward_kwargs")
    add_success_flags(parser)
    add("--grader_timeout", type=float, default=10.0, metavar="SECONDS", help="for each response (default 10)")
    add("--grader_workers", type=int, help="default: one a core, up to 8")


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--question_column", metavar="PATH", help="a name, or a path such as doc.question (default: the usual names)")
    add("--answer_column", metavar="PATH", help="default: ground_truth, answer, final_answer, solution and the like")
    add("--prompt_template", metavar="TEXT", help="make each prompt from its columns, as in '{body}\\n{question}'")


def column_settings(args: argparse.Namespace) -> "ColumnSettings":
    from retain_grpo.tables.columns import ColumnSettings

    return ColumnSettings(**{field.name: getattr(args, field.name, None) for field in fields(ColumnSettings)})


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    helps = {
        "prompt": "a table's text, messages or extra_info.index, by a name or a path such as info.id (default: prompt)",
        "step": "default: step, global_step, gen_step, or else the number in each file's name",
        "successes": "default: successes. Where each row is one rollout, --success_key names its reward instead",
        "count": "the rollouts that those are out of (default: count)",
        "response": "default: response, completion or output",
        "source": "default: data_source or source",
        "answer": "the gold answer (default: ground_truth or gts)",
    }
    for role, text in helps.items():
        parser.add_argument(f"--{role}_column", metavar="PATH", help=text)


def table_columns(args: argparse.Namespace) -> "TableColumns":
    from retain_grpo.runs.table_columns import TableColumns

    named = {field.name: getattr(args, field.name) for field in fields(TableColumns) if field.name.endswith("_column")}
    return TableColumns(**named, names_reward=args.success_key is not None)


def add_success_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--success_key", metavar="NAME", help="the verdict's key or column (default acc), or null")
    add("--success_threshold", type=float, metavar="SCORE", help="the least score that is right, where no verdict is")
    add("--reward_range", nargs=2, type=float, metavar=("LO", "HI"), help="the scores of a wrong and a right answer")


def success_rule(args: argparse.Namespace) -> SuccessRule:
    given = SuccessRule().success_key if args.success_key is None else args.success_key
    success_key = None if given in ("null", "none", "None") else given
    values = {"success_key": success_key, "success_threshold": args.success_threshold}
    return validated(SuccessRule, values, as_typed="--{}".format)


def judging_of(args: argparse.Namespace) -> "Judging":
    """How the flags for success tell a logged rollout right from wrong."""
    from retain_grpo.runs.dumps import Judging

    return Judging(success_rule(args), parse_reward_range(args.reward_range))


def generation_settings(args: argparse.Namespace) -> "GenerationSettings":
    from retain_grpo.evaluation.checkpoints import trained_response_length
    from retain_grpo.evaluation.rollouts import GenerationSettings

    given = {field.name: getattr(args, field.name, None) for field in fields(GenerationSettings)}
    if args.max_tokens is None:
        length = given["max_tokens"] = trained_response_length(args.model_dir)
        limit = f"{length} tokens, as in the run's training" if length else "all that the context leaves"
        tell(f"A response may take {limit}. --max_tokens sets another length.")
    if args.repeatable is None:
        given["repeatable"] = args.seed is not None
    return GenerationSettings(**{name: value for name, value in given.items() if value is not None})


def grading_pool(args: argparse.Namespace) -> "GradingPool":
    from retain_grpo.grading.graders import Grader
    from retain_grpo.grading.workers import GradingPool

    if args.reward_fn is None and args.reward_fn_name != "compute_score":
        warn("--reward_fn_name does nothing without --reward_fn.")
    reward_range = parse_reward_range(args.reward_range)
    grader = Grader(args.reward_fn or args.grader, args.reward_fn_name, args.reward_kwargs or {})
    return GradingPool(grader, args.grader_workers, args.grader_timeout, reward_range, success_rule(args))
