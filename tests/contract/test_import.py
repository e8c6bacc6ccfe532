"""`retain-grpo import`, from a stock run's dumps or a history to the first sweep of the next run."""

import json
import random

import pandas as pd
import pytest

from retain_grpo import PromptMemoryBank, RetainError
from retain_grpo.data.keys import identify
from support.launches import GRPO, N
from support.oracle import Oracle, RetainOracle
from support.reports import write_dump, write_dumps
from support.scripted import row, write_rows

# By prompt, how many of four rollouts were right at each of three steps.
RIGHT = {"always": [4, 4, 4], "learnt": [3, 4, 4], "late": [0, 0, 4], "fell": [4, 4, 1], "never": [0, 0, 0]}
ROWS = [row(text, "4", index=index) for index, text in enumerate([*RIGHT, "unseen"])]
KEYS = {each["prompt"][0]["content"]: identify(each).key for each in ROWS}
REVIEW = f"{GRPO} algorithm.prompt_memory=true algorithm.review_max_interval=8"


def dump(folder, scores):
    """`scores` has each prompt's list of scores at each step."""
    folder.mkdir(parents=True)
    for step in range(len(next(iter(scores.values())))):
        lines = []
        for text, groups in scores.items():
            for score in groups[step]:
                output = f"{text} {step} {score}"
                lines.append({"input": f"user\n{text}\nassistant\n", "output": output, "gts": "4", "score": score})
        (folder / f"{step + 1}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def scores_of(right, wrong=0):
    return {text: [[1] * count + [wrong] * (N - count) for count in counts] for text, counts in right.items()}


@pytest.fixture
def imported(cli, tmp_path):
    def run(*flags, rows=ROWS, folder="stock", status=0):
        data = write_rows(tmp_path / "train.parquet", rows)
        found = cli("import", tmp_path / folder, "--data", data, "--output", tmp_path / "memory", *flags)
        assert found[0] == status, found[2]
        return found[2]

    return run


def means_in(folder):
    bank = PromptMemoryBank.load(folder)
    return {text: bank.mean(key) for text, key in KEYS.items() if key in bank}


@pytest.mark.parametrize("seed", range(3))
def test_the_bank_is_the_one_that_the_run_would_have_had(imported, tmp_path, seed):
    rng = random.Random(seed)
    scores = {text: [[rng.choice([-1.5, -1, 0.25, 1]) for _ in range(N)] for _ in range(5)] for text in RIGHT}
    dump(tmp_path / "stock" / "rollouts", scores)
    imported("--reward_range", -1, 1)
    oracle = Oracle(N)
    for step in range(5):
        oracle.step([(text, max(0, (score + 1) / 2)) for text, groups in scores.items() for score in groups[step]])
    assert means_in(tmp_path / "memory") == pytest.approx({text: float(mu) for text, mu in oracle.mu.items()})


@pytest.mark.parametrize("wrong", [0, -1])
def test_the_mastered_rest_from_step_1_and_pre_init_samples_only_the_unmatched(
    imported, launch, tmp_path, caplog, wrong
):
    dump(tmp_path / "stock" / "rollouts", scores_of(RIGHT | {"elsewhere": [1, 1, 1]}, wrong))
    write_dumps(tmp_path / "stock" / "validation", {"held out": [1, 1]}, validation=True)
    said = imported()
    assert "validation" not in said
    assert "5 of the 6 prompts in --data matched, and 2 are mastered" in said
    assert "1 prompts in --data were never sampled" in said and "1 prompts of the run are in none" in said

    start = f"{REVIEW} algorithm.memory_bank_init_path={tmp_path}/memory"
    first_sweep = launch(ROWS, overrides=start).begin().train(2)
    assert sorted(text for batch in first_sweep for text in batch) == ["fell", "late", "never", "unseen"]
    assert "2 of 6 training prompts rest at the start" in caplog.text
    orders = {
        str(launch(ROWS, overrides=f"{start} data.seed={seed}", name=f"seed_{seed}").begin().train(2))
        for seed in range(3)
    }
    assert len(orders) > 1
    run = launch(ROWS, overrides=f"{start} algorithm.pre_init_memory_bank=true", name="pre_init").begin()
    assert [each["raw_prompt"][0]["content"] for each in run.pre_initialised] == ["unseen"]


def test_import_and_bank_count_the_same_prompts_as_mastered(imported, cli, tmp_path):
    # After one failure, `fell` does not rest. But its mean is still above 3/4.
    dump(tmp_path / "stock", scores_of({"always": [4, 4, 4], "fell": [4, 4, 3], "never": [0, 0, 0]}))
    assert "and 2 are mastered" in imported()
    summary = cli("bank", tmp_path / "memory")[1].splitlines()
    header, cells = (line.replace(" ", "").split("|") for line in (summary[-3], summary[-1]))
    assert cells[header.index("Mastered")] == "2"


def test_the_flags_that_it_prints_start_retain_grpo_with_the_runs_record(imported, launch, tmp_path, caplog):
    dump(tmp_path / "stock", scores_of(RIGHT))
    said = imported()
    assert "review" not in said
    run = launch(ROWS, overrides=said.splitlines()[-1]).begin()
    oracle = RetainOracle()
    for step in range(3):
        oracle.step([(text, score) for text, groups in scores_of(RIGHT).items() for score in groups[step]])
    oracle.b = None  # the overall mean starts again in a new run
    rollouts = [(text, score) for text in RIGHT for score in (1, 0)]
    advantage = oracle.step(rollouts)
    run.observe(ROWS[:5], [score for _, score in rollouts])
    assert run.advantages == pytest.approx([advantage(*rollout) for rollout in rollouts])
    assert "does not read" not in caplog.text and "rest at the start" not in caplog.text


def test_a_history_gives_the_bank_of_its_own_run(imported, launch, tmp_path):
    run = launch(ROWS, overrides=f"{GRPO} algorithm.prompt_memory=true").begin()
    for step in range(3):
        run.observe(ROWS[:5], [score * 0.9**step for groups in scores_of(RIGHT).values() for score in groups[step]])
    imported(folder="run")
    assert means_in(tmp_path / "memory") == pytest.approx({text: run.bank.mean(KEYS[text]) for text in RIGHT})


def test_rows_that_repeat_a_prompt_under_another_index_share_its_record(imported, tmp_path):
    dump(tmp_path / "stock", scores_of(RIGHT))
    assert "6 of the 7 prompts in --data matched, and 3 are mastered" in imported(
        rows=[*ROWS, row("always", "4", index=9)]
    )


def test_transcripts_hold_each_prompts_latest_right_response_and_can_be_protected(imported, launch, tmp_path):
    dump(tmp_path / "stock", scores_of(RIGHT | {"fell": [4, 4, 0]}))
    assert "without special tokens" in imported("--transcripts", tmp_path / "right.parquet")
    chats = [[turn["content"] for turn in chat] for chat in pd.read_parquet(tmp_path / "right.parquet").messages]
    assert chats == [
        [text, f"{text} {step} 1"] for text, step in (("always", 2), ("learnt", 2), ("late", 2), ("fell", 1))
    ]
    run = launch(ROWS, overrides=f"{GRPO} algorithm.protect_transcripts={tmp_path}/right.parquet")
    assert len(run.run.memory.protected) == 4


def test_transcripts_leave_out_the_responses_that_the_dumps_mark_overlong(imported, tmp_path):
    overlong = {"always": [[0, 1], [0, 1]], "learnt": [[], [1]], "late": [[], [0, 1]]}  # the rollouts, at each step
    for step in (1, 2):
        lines = []
        for text, marked in overlong.items():
            for sample in range(2):
                said = {"input": f"user\n{text}\nassistant\n", "output": f"{text} {step} {sample}", "gts": "4"}
                lines.append(said | {"score": 1, "overlong": sample in marked[step - 1]})
        write_dump(tmp_path / "stock", step, lines)
    said = imported("--transcripts", tmp_path / "right.parquet")
    replies = [chat[-1]["content"] for chat in pd.read_parquet(tmp_path / "right.parquet").messages]
    assert replies == ["learnt 2 0", "late 1 1"]
    assert "Left out: 1 solved prompts have only right responses that the dumps mark `overlong`." in said


def test_what_cannot_be_imported_is_refused_and_nothing_is_written(imported, tmp_path):
    dump(tmp_path / "stock", scores_of(RIGHT))
    dump(tmp_path / "shaped", scores_of(RIGHT, wrong=0.8))
    assert "None of the run's 5 prompts is in --data" in imported(rows=[row("other", "4")], status=2)
    assert "--success_threshold" in imported(folder="shaped", status=2)
    assert "End its name in .parquet" in imported("--transcripts", tmp_path / "right.txt", status=2)
    assert "exists already" in imported("--transcripts", tmp_path / "train.parquet", status=2)
    assert not (tmp_path / "memory").exists()
    imported()
    assert "exists already" in imported(status=2)


def test_a_run_that_cannot_use_the_import_says_so(imported, launch, tmp_path, caplog):
    dump(tmp_path / "stock", scores_of(RIGHT))
    imported()
    start = f"algorithm.memory_bank_init_path={tmp_path}/memory"
    launch(ROWS, overrides=f"{start} algorithm.adv_estimator=ema_grpo", name="ema")
    assert "does not read" not in caplog.text
    launch(ROWS, overrides=f"{GRPO} {start}")
    assert "This run's estimator does not read" in caplog.text and "review_max_interval" not in caplog.text
    with pytest.raises(RetainError, match="holds none of the training prompts"):
        launch([row("other", "4"), row("more", "4")], overrides=start, name="other")


def test_a_run_in_pairs_is_imported_as_retain_grpo_would_have_kept_it(imported, launch, tmp_path):
    scores = {"always": [[1, 1]] * 4, "learnt": [[0, 1], [1, 0], [1, 1], [1, 1]]}
    dump(tmp_path / "stock" / "rollouts", scores)
    assert "and 1 are mastered" in imported()
    oracle = RetainOracle()
    for step in range(4):
        oracle.step([(text, score) for text, groups in scores.items() for score in groups[step]])
    pairs = "algorithm.adv_estimator=retain_grpo actor_rollout_ref.rollout.n=2"
    run = launch(ROWS, overrides=f"{pairs} algorithm.memory_bank_init_path={tmp_path}/memory").begin()
    for text, (successes, rollouts) in oracle.counts.items():
        entries = run.bank.entries([KEYS[text]])
        assert (*entries.successes, *entries.rollouts) == pytest.approx((float(successes), float(rollouts)))
