import errno
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

from retain_grpo import PromptMemoryBank, RetainError, ema_advantages
from retain_grpo.core.rewards import RewardScale
from retain_grpo.data.keys import identify
from retain_grpo.data.prompts import PromptTable
from retain_grpo.store.starting_bank import open_bank
from retain_grpo.util import files
from support.scripted import row


def contents(bank):
    return bank.settings, bank.measured_with, [(k, bank.mean(k), bank.initial_mean(k), bank.visits(k)) for k in bank]


@pytest.fixture
def saved(tmp_path):
    bank = PromptMemoryBank(5, kl_gamma=2, reward_range=(-1, 1))
    bank.measured_with = {"model": "m", "temperature": 1.0}
    for rewards in np.random.default_rng(0).random((2, 4)):
        ema_advantages(bank, [7, "7", "é\n\ud800", 2**70], rewards)
    bank.save(tmp_path / "bank.json")
    return bank, tmp_path / "bank.json"


def test_round_trip_even_after_reformatting(saved):
    bank, path = saved
    assert contents(PromptMemoryBank.load(path)) == contents(bank)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert contents(PromptMemoryBank.load(path)) == contents(bank)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: '{"architectures": "Llama"}', "not a retain-grpo-bank"),
        (lambda text: text.replace('"version":2', '"version":3'), "Upgrade"),
        (lambda text: text.replace('"successes":[', '"successes":[9'), "more successes than rollouts"),
        (lambda text: text.replace('"rollouts":[', '"rollouts":[9'), "checksum"),
        (lambda text: text.replace('"pools_visits":false', '"pools_visits":true'), "checksum"),
        (lambda text: text.replace('"visits":[2', '"visits":[3'), "checksum"),
        (lambda text: "[" * 1_000_000, "nested too deeply"),
        (lambda text: text.replace('"m"', "[" * 300 + "]" * 300), "measured_with.model.*Recursion error"),
        (lambda text: text.replace('"visits":[2', '"visits":[0'), "visits.0.*greater than or equal to 1"),
        (lambda text: text.replace('"visits":[2,', '"visits":['), "one number per key"),
        (lambda text: text.replace('"keys":[7', '"keys":["7"'), "not distinct"),
        (lambda text: text.replace('"keys":[7', '"keys":[true'), "keys.0"),
        (lambda text: text.replace('"step"', '"steps"'), "step.*required"),
        (lambda text: text.replace('"kl_gamma"', '"gamma"'), "gamma"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    _, path = saved
    path.write_text(damage(path.read_text()))
    with pytest.raises(RetainError, match=f"bank.json.*{message}"):
        PromptMemoryBank.load(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.json").open("wb") as sparse:
        sparse.truncate(files.MAX_JSON_BYTES + 1)
    with pytest.raises(RetainError, match="larger than the limit"):
        PromptMemoryBank.load(tmp_path / "big.json")


def test_a_full_disk_leaves_the_earlier_file_whole(saved, monkeypatch):
    bank, path = saved
    before = path.read_bytes()
    ema_advantages(bank, ["new"], [1])

    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*bank\.json"):
        bank.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def mutate(data, rng):
    at, junk = rng.randrange(len(data)), [None, True, -1, 1e400, 10**400, "x", [], {}, [[]], {"a": 1}]
    kind = rng.randrange(4)
    if kind < 3:
        return [data[:at] + rng.randbytes(1), data[:at] + b"%d" % rng.randrange(10), data[:at]][kind] + data[at + 1 :]
    parent = document = json.loads(data)
    while True:
        name = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[name], dict | list) and parent[name] and rng.random() < 0.7):
            parent[name] = rng.choice(junk)
            return json.dumps(document).encode()
        parent = parent[name]


def test_fuzz_yields_the_whole_bank_or_our_error(saved):
    bank, path = saved
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(3000):
        path.write_bytes(mutate(data, rng))
        try:
            assert contents(PromptMemoryBank.load(path)) == contents(bank)
        except RetainError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 2500


def imported(tmp_path, document, rows):
    path = tmp_path / "authors.json"
    path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    return open_bank(path, PromptTable(map(identify, rows)), RewardScale())


@pytest.mark.parametrize(
    ("document", "first"),
    [
        ({"bank": {"3": [0.5, 4], "9": [1, 1]}, "initial_acc": {"3": 0.25}}, 0.25),
        ({"3": [0.5, 4]}, 0.5),
        ({"3": [0.5, 0.1, 4]}, 0.5),
    ],
)
def test_the_authors_files_are_imported_by_index(tmp_path, document, first):
    rows = [row("a", index=3), row("a", index=3), row("b", index=4)]
    assert contents(imported(tmp_path, document, rows))[2] == [(identify(rows[0]).key, 0.5, first, 4)]


def test_an_imported_mean_is_put_on_the_banks_scale(tmp_path):
    assert contents(imported(tmp_path, {"0": [-0.5, 1]}, [row("a", source="math_dapo", index=0)]))[2][0][1] == 0.25


@pytest.mark.parametrize("rows", [[row("a", index=0), row("b", index=0)], [row("a"), row("b")]])
def test_an_ambiguous_index_is_refused(tmp_path, rows):
    with pytest.raises(RetainError, match="index 0 belongs to 2 different prompts"):
        imported(tmp_path, {"0": [0.5, 1]}, rows)


def test_fuzz_of_the_authors_format_yields_valid_entries_or_our_error(tmp_path):
    data, rng = (
        json.dumps({"bank": {"0": [0.5, 4], "1": [1, 0.1, 2]}, "initial_acc": {"0": 0.25}}).encode(),
        random.Random(0),
    )
    for _ in range(1000):
        try:
            bank = imported(tmp_path, mutate(data, rng), [row("a", index=0), row("b", index=1)])
        except RetainError as error:
            assert "authors.json" in str(error)
        else:
            assert all(
                0 <= mean <= 1 and 0 <= first <= 1 and visits >= 1 for _, mean, first, visits in contents(bank)[2]
            )


def test_the_package_imports_with_numpy_alone():
    script = "import sys, numpy; before = set(sys.modules); import retain_grpo; print(*set(sys.modules) - before)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names <= {"retain_grpo", "numpy"}


def test_save_and_load_agree_on_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    PromptMemoryBank(rollout_n=3).save("~/bank.json")
    assert (tmp_path / "bank.json").is_file() and PromptMemoryBank.load("~/bank.json").settings.rollout_n == 3
