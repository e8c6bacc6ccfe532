"""The description and the example in each command's `--help`."""

import textwrap

_WIDTH = 100
_CHECKPOINT = "runs/mine/global_step_100"
# By the words after `retain-grpo`. An action is described where it is defined.
_DESCRIPTIONS = {
    "demo": "Train a tiny model, or your own, through verl on the CPU, and write its report.",
    "doctor": "Check the installation, and what a training command would do with its data and its bank. The command "
    "follows `--`, and is not run.",
    "precompute": "Sample and score each training prompt once, outside training. The bank that this writes, with the "
    "right responses beside it, takes the place of pre-init in any run that names it as "
    "algorithm.memory_bank_init_path.",
    "merge": "Join the banks that `precompute --shard` wrote, and their right responses.",
    "convert": "Turn a file of problems into verl parquet, with an instruction that suits verl's scorer.",
    "eval": "Measure pass@k of a model, of each checkpoint of a run, or of saved responses, with the shares that were "
    "cut off, guessed and unanswered. The same command resumes.",
    "compare": "Show the change in pass@k between evaluations, and the problems that were learned or forgotten by more "
    "than sampling noise explains.",
    "report": "Write one HTML page of what runs learned and forgot, from verl's dumps, the memory's history, "
    "or a table of rollouts, such as TRL's and ms-swift's logs of completions.",
    "import": "Make a memory from a finished run, even one that had none, so that the next run knows its prompts.",
    "transcripts": "Show what algorithm.protect_transcripts would protect of some chats, under a model's chat "
    "template. It needs no GPU, and exits with 2 where a launch would refuse.",
    "kept": "Count, read, edit or export the right responses that a run has kept.",
    "bank": "Show a summary of a bank, or the record of some of its prompts.",
}
_EXAMPLES = {
    "": "eval --help",
    "demo": "demo --output runs/demo",
    "doctor": "doctor --train_file train.parquet --bank bank.json",
    "precompute": "precompute --model_dir Qwen/Qwen3-1.7B --train_file train.parquet --output bank.json",
    "merge": "merge bank_0.json bank_1.json --output bank.json",
    "convert": "convert problems.csv --data_source openai/gsm8k --output train.parquet",
    "eval": "eval --model_dir runs/mine --datasets math500.jsonl --n 32",
    "compare": "compare runs/mine/eval/step_0.json runs/mine/eval/step_100.json",
    "report": "report runs/mine --output report.html",
    "import": "import runs/mine --data train.parquet --output runs/memory",
    "transcripts": "transcripts sft.parquet --model Qwen/Qwen3-1.7B",
    "bank": f"bank {_CHECKPOINT} --search triangle",
    "kept": "kept runs/mine list",
    "kept list": "kept runs/mine list --sort slip --limit 5",
    "kept delete": "kept runs/mine delete --pattern 'sys.exit' --dry_run",
    "kept export": "kept runs/mine export --output kept.jsonl",
    "kept undo": "kept runs/mine undo",
    "kept pack": f"kept {_CHECKPOINT} pack",
    "kept repair": f"kept {_CHECKPOINT} repair",
    "kept prune": "kept runs/mine prune",
}


def help_for(prog: str, description: str | None) -> tuple[str, str]:
    """The description and the closing example of the parser `prog`, which may have a `description` of its own."""
    command = " ".join(word for word in prog.split()[1:] if word.islower())  # without placeholders, such as PATH
    return textwrap.fill(description or _DESCRIPTIONS[command], _WIDTH), f"example:\n  retain-grpo {_EXAMPLES[command]}"
