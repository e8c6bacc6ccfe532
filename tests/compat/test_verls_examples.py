"""verl's own example commands, through `doctor`. RETAIN_GRPO_TEST_VERL_CHECKOUT names a checkout of verl.

Put that checkout first on PYTHONPATH too, since its examples use its config keys.
"""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

MAIN_PPO = "verl.trainer.main_ppo"
# A script can reach no program but these, and the launchers below.
HARMLESS = ("date", "dirname", "basename", "env", "awk", "tr", "cat", "sed", "grep", "cut", "seq")
DO_NOTHING = ("mkdir", "hf")
# It fails on `python -c "import torch_npu"`, so that scripts take their branch for GPUs.
LAUNCHER = f"""
[[ " $* " == *" {MAIN_PPO} "* ]] && printf '%s\\0' "${{0##*/}}" "$@" > "$RECORD"
[[ $1 != -c ]]
"""
UNSET = re.compile(r"line \d+: ([A-Za-z_]\w*): (?:unbound variable|(?:must )?set )")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """Each example's path, and the words of its command."""
    if "RETAIN_GRPO_TEST_VERL_CHECKOUT" not in os.environ:
        pytest.skip("set RETAIN_GRPO_TEST_VERL_CHECKOUT to a checkout of verl")
    sandbox = tmp_path_factory.mktemp("sandbox")
    examples = shutil.copytree(Path(os.environ["RETAIN_GRPO_TEST_VERL_CHECKOUT"], "examples"), sandbox / "examples")
    bash = shutil.which("bash")
    programs = sandbox / "bin"
    programs.mkdir()
    for name in HARMLESS:
        (programs / name).symlink_to(shutil.which(name))
    stubs = dict.fromkeys(("python", "python3", "uv"), LAUNCHER) | dict.fromkeys(DO_NOTHING, "") | {"tee": "cat"}
    for name, body in stubs.items():
        (programs / name).write_text(f"#!{bash}\n{body}\n")
        (programs / name).chmod(0o755)

    scripts = [script for script in sorted(examples.rglob("*.sh")) if re.search(rf"{MAIN_PPO}\b", script.read_text())]
    assert scripts
    return {str(script.relative_to(examples)): command_of(bash, script, sandbox) for script in scripts}


def command_of(bash, script, sandbox):
    """A variable that the script leaves to its user gets a stand-in value."""
    record = sandbox / "record"
    record.unlink(missing_ok=True)
    variables = {"PATH": str(sandbox / "bin"), "HOME": str(sandbox), "RECORD": str(record)}
    variables["BASH_FUNC_ulimit%%"] = "() { :; }"  # a builtin, so its stub is a function
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
    while True:
        said = subprocess.run([bash, script], env=variables, cwd=sandbox, **options).stderr
        if record.exists():
            return record.read_text().split("\0")[:-1]
        unset = UNSET.search(said)
        assert unset and unset[1] not in variables, f"{script} started no training:\n{said[-1000:]}"
        variables[unset[1]] = "given"


def settings_of(words):
    overrides = OverridesParser.create().parse_overrides([word for word in words if "=" in word and word[0] != "-"])
    return {override.key_or_group: override.value() for override in overrides}


def replays_routes(words):
    settings = settings_of(words)
    modes = [value for key, value in settings.items() if key.endswith("router_replay.mode")]
    return settings.get("actor_rollout_ref.rollout.enable_rollout_routing_replay") or set(modes) - {"disabled"}


def test_watch_accepts_them_all_and_anchor_those_with_groups(commands, cli, capsys):
    def doctor(*words):
        return json.loads(cli("doctor", "--json", "--", *words)[1])

    counts = Counter()
    wrong = {}
    notes = []
    for name, words in commands.items():
        if errors := doctor(*words, "+preset=watch")["errors"]:
            if doctor(*words)["errors"] == errors and errors[0].startswith("Hydra rejects"):
                counts["broken without a preset"] += 1
                notes.append(f"{name}: {errors[0]}")
            else:
                wrong[name, "watch"] = errors
            continue
        counts["watch accepts"] += 1
        report = doctor(*words, "+preset=anchor")
        said = "\n".join(report["errors"])
        if settings_of(words).get("actor_rollout_ref.rollout.n", 1) < 2:
            outcome, as_expected = "anchor refuses rollout.n=1", "rollout.n must be at least 2" in said
        elif replays_routes(words):
            outcome, as_expected = "anchor refuses routing replay", "needs data that a kept response" in said
        else:
            outcome, as_expected = "anchor accepts", not said and report["command"]["anchors"] == "on"
            skipping = report["command"].get("skipping", "")
            counts["with skipping on"] += skipping == "on"
            if skipping != "on":
                notes.append(f"{name}: skipping is {skipping}")
        counts[outcome] += 1
        if not as_expected:
            wrong[name, "anchor"] = said
    with capsys.disabled():
        print(f"\nOf {len(commands)} commands: {dict(counts)}", *notes, sep="\n")
    assert not wrong
    assert counts["watch accepts"] > counts["broken without a preset"], "is the checkout first on PYTHONPATH?"
