"""`retain-grpo kept` and `retain-grpo bank`."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from retain_grpo import PromptMemoryBank, RetainError, ema_advantages
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.data.keys import identify
from retain_grpo.store import checkpoint, provenance, state_file
from support.checkpoints import stored
from support.locks import held_elsewhere
from support.paths import RELEASED_RUN
from support.scripted import row, write_rows

RELEASED = RELEASED_RUN / "checkpoints"
ROWS = [row("2+2=", "4", "sums", index=0), row("3+3=", "6", "sums", index=1), row("2*4=", "8", "products", index=2)]
KEYS = [identify(each).key for each in ROWS]
RESPONSES = ["4", "any number", "t8"]  # the "t" is a tool's


@pytest.fixture
def run(tmp_path, tiny, tiny_model):
    """verl's marker names step 3. Step 4 is a save that it never finished."""
    kept, bank = KeptResponses(), PromptMemoryBank(4)
    for step, (key, each, text) in enumerate(zip(KEYS, ROWS, RESPONSES, strict=True), start=1):
        ids = [tiny.tokenizer.encode(part, add_special_tokens=False) for part in (each["prompt"][0]["content"], text)]
        response = KeptResponse.of(*ids, loss_mask=[letter != "t" for letter in text])
        kept.keep(key, replace(response, step=step, reward=1.0, pass_rate=0.25))
    kept.entry(KEYS[1]).slip = 0.5
    ema_advantages(bank, KEYS, [1, 0.5, 0])
    state = checkpoint.State(
        tokenizer=provenance.describe_tokenizer(tiny.tokenizer),
        tokenizer_path=str(tiny_model),
        scorer={"reward_function": "lenient.py"},
        sampled=KEYS[1:],
    )
    for step in (3, 4):
        checkpoint.save(tmp_path / "run" / f"global_step_{step}", bank, state, kept)
    (tmp_path / "run" / checkpoint.MARKER_FILE).write_text("3")
    return tmp_path / "run"


def keys_in(run, step=3):
    return list(checkpoint.read(run / f"global_step_{step}").kept)


def cells(output):
    lines = [line for line in output.splitlines() if line.startswith("|")][2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_counts_by_source(cli, run):
    output = cli("kept", run)[1]
    assert "global_step_3: 3 kept responses" in output and "3 scored by reward_function=lenient.py" in output
    assert cells(output) == [["products", "1", "0.0", "2", "1.000", "-"], ["sums", "2", "0.0", "6", "1.000", "0.500"]]


def test_list_and_search(cli, run):
    found = cli("kept", run, "list", "--sort", "slip", "--limit", 1)[1]
    assert f"{KEYS[1]}\n  step 2, reward 1, slip 0.500, 10 tokens\n  prompt:   3+3=\n  response: any number\n" in found
    assert "Showing 1 of 3" in found
    for flags, keys in [
        (["--pattern", r"\d"], [KEYS[2], KEYS[0]]),
        (["--pattern", r"\d", "--source", "sums"], [KEYS[0]]),
        (["--prompt_pattern", "^3"], [KEYS[1]]),
    ]:
        assert [line for line in cli("kept", run, "list", *flags)[1].splitlines() if "|" in line] == keys


@pytest.mark.parametrize("flags", [["--key", KEYS[1]], ["--pattern", "any"], ["--source", "sums", "--pattern", "n"]])
def test_delete_and_undo(cli, run, flags):
    before = stored(run / "global_step_3")
    assert "1 of 3 responses match" in cli("kept", run, "delete", *flags, "--dry_run")[1]
    assert keys_in(run) == KEYS
    cli("kept", run, "delete", *flags)
    assert (keys_in(run), keys_in(run, 4)) == ([KEYS[0], KEYS[2]], KEYS)
    assert stored(run / "global_step_3")[1].sampled == KEYS[2:]
    cli("kept", run, "delete", "--source", "products")
    assert keys_in(run) == KEYS[:1]
    assert [cli("kept", run, "undo")[0] for _ in range(3)] == [0, 0, 2]
    assert stored(run / "global_step_3") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["delete"], "Say which responses"),
        (["delete", "--key", "typo"], "No response is kept under the key 'typo'"),
        (["delete", "--source", "sum"], "There are: ['products', 'sums']"),
        (["export", "--output", "out.csv"], "must end in .jsonl or .parquet"),
        (["list", "--tokenizer", "/no/such/folder"], "Name the run's with --tokenizer"),
    ],
)
def test_mistakes_are_refused(cli, run, arguments, message):
    status, _, error = cli("kept", run, *arguments)
    assert (status, keys_in(run)) == (2, KEYS) and message in error


def test_a_run_that_is_training_can_be_read_and_not_edited(cli, run):
    with held_elsewhere("lock_run(path)", run):
        assert "is in use by" in cli("kept", run, "delete", "--source", "sums")[2]
        assert [cli("kept", run, *action)[0] for action in ([], ["pack"])] == [0, 0]
    assert keys_in(run) == KEYS


def test_undo_takes_back_a_regrade_of_an_earlier_release(cli, run):
    """That command left the original under this name, dropped the failures, and gave the others its own scorer."""
    folder = run / "global_step_3"
    before = stored(folder)
    shutil.copy(folder / "retain_state.npz", folder / "retain_state.before_edit_1.npz")
    opened = checkpoint.read(folder)
    opened.kept.remove(KEYS[1])
    opened.kept.confirm(KEYS[0], 0.5, {"reward_function": "strict.py:judge", "reward_function_path": "/strict.py"})
    state_file.write(folder / "retain_state.npz", 3, opened.state, opened.kept)
    assert "1 scored by reward_function=strict.py:judge" in cli("kept", run)[1]
    assert cli("kept", run, "undo")[0] == 0
    assert stored(folder) == before


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_export_trains_on_the_policys_tokens_alone(cli, run, tiny, tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"

    def exported(*flags):
        error = cli("kept", run, "export", "--output", path, *flags)[2]
        text = path.read_text() if suffix == "jsonl" else pd.read_parquet(path).to_json(orient="records", lines=True)
        return [json.loads(line) for line in text.splitlines()], error

    rows, _ = exported()
    assert [each["response"] for each in rows] == RESPONSES
    assert rows[2] == {
        "key": KEYS[2],
        "data_source": "products",
        "step": 3,
        "reward": 1,
        "pass_rate": 0.25,
        "slip": None,
        "prompt": "2*4=",
        "response": "t8",
        "input_ids": tiny.tokenizer.encode("2*4=t8", add_special_tokens=False),
        "loss_mask": [0, 0, 0, 0, 0, 1],
    }
    rows, error = exported("--train_file", write_rows(tmp_path / "data.parquet", ROWS))
    assert rows[0]["messages"] == [{"role": "user", "content": "2+2="}, {"role": "assistant", "content": "4"}]
    assert len(rows) == 2 and "1 responses are left out" in error


def test_a_released_checkpoint_is_listed_and_edited_and_still_stands_alone(cli, tiny_model, tmp_path):
    folder = shutil.copytree(RELEASED / "global_step_3", tmp_path / "global_step_3")
    original = (folder / checkpoint.STATE_FILE).read_bytes()
    first, *rest = keys_in(tmp_path)
    assert "step -, reward -" in cli("kept", folder, "list", "--tokenizer", tiny_model)[1]
    cli("kept", folder, "delete", "--key", first)
    assert keys_in(shutil.copytree(folder, tmp_path / "there" / folder.name).parent) == rest
    cli("kept", folder, "undo")
    assert (folder / checkpoint.STATE_FILE).read_bytes() == original


def test_the_public_bank_loads_from_a_run_or_a_checkpoint(run):
    assert PromptMemoryBank.load(run).step == 3
    bank = PromptMemoryBank.load(str(run / "global_step_4"))
    assert isinstance(bank, PromptMemoryBank) and bank.step == 4
    assert list(map(bank.mean, KEYS)) == [1, 0.5, 0]
    with pytest.raises(RetainError, match=f"{run.parent} is not a checkpoint"):
        PromptMemoryBank.load(run.parent)


def test_a_banks_summary(cli, run):
    assert cells(cli("bank", run)[1]) == [
        ["products", "1", "0.000", "0.000", "0", "1", "1.0"],
        ["sums", "2", "0.750", "0.750", "1", "0", "1.0"],
        ["All", "3", "0.500", "0.500", "1", "1", "1.0"],
    ]


def test_a_prompts_record_has_its_text_and_visits(cli):
    output = cli("bank", RELEASED, "--search", "P04")[1]
    key = output.splitlines()[0]
    visits = pd.read_parquet(RELEASED / "prompt_history").query("key == @key")
    assert "text: p04:" in output and "Showing 1 of 1" in output and len(visits) == 2
    for visit in visits.itertuples():
        assert f"step {visit.step}: {visit.successes} of 4 right, mean {visit.mu:.4g}" in output
    assert cli("bank", RELEASED, "--key", key)[1] == output
    assert "Find its key with --search" in cli("bank", RELEASED, "--key", "p04")[2]


def test_a_bank_file_with_any_keys_is_safe_to_print(cli, tmp_path):
    bank = PromptMemoryBank(2)
    ema_advantages(bank, [7, "\x1b[2Jx|1|0"], [0.25, 1])
    bank.save(tmp_path / "bank.json")
    assert "mean 0.25, first mean 0.25, 1 visits, not mastered" in cli("bank", tmp_path / "bank.json", "--key", 7)[1]
    for flags in ([], ["--search", "x"]):
        output = cli("bank", tmp_path / "bank.json", *flags)[1]
        assert "[2Jx" in output and "\x1b" not in output
