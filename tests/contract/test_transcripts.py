"""`algorithm.protect_transcripts`, from a user's file to the rows that the actor would get."""

import copy
import hashlib
import json
import shutil
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from retain_grpo import RetainError
from retain_grpo.training.step.actor_batch import BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import RowSummary
from support.chats import chat
from support.launches import GRPO, OLD, N, numbered
from support.paths import INPUTS, SAMPLES
from support.scripted import write_rows

ROWS = numbered(2)
UNIT = 0.75  # of Dr. GRPO, for one success among four
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}({{ call.name }}){% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
DATED = "{{ strftime_now('%d %B %Y') }}\n" + TEMPLATE
# As Qwen3's, it keeps the reasoning of the last turn alone.
FORGETFUL = TEMPLATE.replace("message.content", "message.content if loop.last else message.content.split('#')[-1]")


@pytest.fixture
def start(launch, tiny, tmp_path):
    def started(chats, overrides="", template=TEMPLATE, file="chat.jsonl", **options):
        path = tmp_path / file
        path.parent.mkdir(exist_ok=True)
        if isinstance(chats, bytes):
            path.write_bytes(chats)
        elif path.suffix == ".parquet":
            pd.DataFrame(chats).to_parquet(path)
        else:
            path.write_text("".join(json.dumps(each) + "\n" for each in chats))
        tokenizer = copy.deepcopy(tiny.tokenizer)
        tokenizer.chat_template = template
        settings = f"{GRPO} algorithm.norm_adv_by_std_in_grpo=false algorithm.protect_transcripts={path} {overrides}"
        return launch(ROWS, overrides=settings, tokenizer=tokenizer, **options).begin(options.get("resume") or 0)

    return started


@pytest.fixture
def kept(tiny):
    """Each kept row of a run as text, with brackets around the tokens that are trained on."""

    def texts(run):
        rows = []
        for response in map(run.run.memory.kept.__getitem__, run.run.memory.kept):
            tokens = tiny.tokenizer.convert_ids_to_tokens(response.response_ids.tolist())
            marked = (
                f"[{token}]" if counts else token for token, counts in zip(tokens, response.policy_tokens, strict=True)
            )
            rows.append(tiny.tokenizer.decode(response.prompt_ids) + "".join(marked).replace("][", ""))
        return rows

    return texts


def step(run, probability, rewards=(0,) * 2 * N):
    """One step under a policy that gives every token this probability, then a save. Returns the plan's replays."""
    run.observe(ROWS, rewards)
    lengths = np.full(2 * N, 100)
    actor = SimpleNamespace(
        shape=BatchShape(mini_batch=2 * N, update=Cut(ranks=1), scoring=Cut(ranks=1)),
        summary=lambda: RowSummary.of(lengths > 0, lengths + 2, lengths, np.ones(800), lengths.cumsum() - lengths),
        score=lambda rows: [np.full(len(row.response_mask), np.log(probability)) for row in rows],
    )
    plans = []
    planned = run.run.reporter.planned
    run.run.reporter.planned = lambda step, plan, *rest: plans.append(plan) or planned(step, plan, *rest)
    run.run.plan(run.observed, actor)
    run.run.reporter.planned = planned
    run.run.save(run.step, lambda: None)
    return plans[0].replays


def test_only_the_assistants_turns_count_and_nothing_is_sampled(start, kept):
    run = start([chat("hi", "ho", "and?", "so", "unanswered"), chat("x", "y"), chat("x", "y")])
    assert kept(run) == ["u:hi<end>\na:[ho<end>]\nu:and?<end>\na:[so<end>]", "u:x<end>\na:[y<end>]"]
    assert run.pre_initialised == []


def test_a_template_that_rewrites_earlier_turns_gives_each_turn_its_own_context(start, kept):
    run = start([chat("p", "why#a", "q", "because#b")], template=FORGETFUL)
    assert kept(run) == ["u:p<end>\na:[why#a<end>]", "u:p<end>\na:a<end>\nu:q<end>\na:[because#b<end>]"]


def test_a_template_with_no_end_of_turn_still_holds_the_stop(start, kept, tiny):
    assert kept(start([chat("1+1=", "2")], template=tiny.tokenizer.chat_template)) == ["1+1=[2<end>]"]


def test_the_runs_own_template_and_its_arguments_apply(start, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPLATE", "{{ opening }}{{ tools | length }}" + TEMPLATE)
    own = "actor_rollout_ref.model.custom_chat_template=${oc.env:TEMPLATE} +data.apply_chat_template_kwargs.opening=Z"
    assert kept(start([chat("x", "y", tools=[{"name": "f"}])], own)) == ["Z1u:x<end>\na:[y<end>]"]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
WITH_A_TOOL = [{"role": "user", "content": "x"}, CALL, {"role": "tool", "content": "7"}, chat("", "y")["messages"][1]]


@pytest.mark.parametrize(
    ("file", "chats"),
    [
        ("chat.parquet", [{"messages": WITH_A_TOOL}]),
        ("chat.parquet", [{"messages": json.dumps(WITH_A_TOOL)}]),
        ("chat.jsonl", ("\ufeff" + json.dumps({"messages": WITH_A_TOOL}) + "\r\n\r\n").encode()),
        ("chat.json", json.dumps([{"messages": WITH_A_TOOL}], indent=2).encode("utf-16")),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(start, kept, file, chats):
    assert kept(start(chats, file=file)) == ["u:x<end>\na:[(f)<end>]\nt:7<end>\na:[y<end>]"]


def test_sharegpts_form_is_read(start, kept):
    turns = [{"from": "human", "value": "x"}, {"from": "gpt", "value": "y"}]
    assert kept(start([{"conversations": turns}])) == ["u:x<end>\na:[y<end>]"]


def test_bad_rows_are_named_together(start):
    narrated = {"messages": [{"role": "narrator", "content": "x"}]}
    with pytest.raises(RetainError) as refusal:
        start([chat("x", "y"), chat("x"), {"text": "x"}, chat("x", " "), narrated, chat("x", "y", images=["a.png"])])
    causes = ["no turn of the assistant's", "no `messages`, only text", "is empty", "'narrator'", "images"]
    first, *lines = str(refusal.value).splitlines()
    assert "protect_transcripts: 5 rows" in first
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), start=2):
        assert f"chat.jsonl, line {number}:" in line and cause in line


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (TEMPLATE.replace("message.content", "message.content.split('#')[-1]"), "leaves out part of turn 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_chat_that_the_template_cannot_write_whole_is_refused(start, template, cause):
    with pytest.raises(RetainError, match=f"line 1: .*{cause}"):
        start([chat("x", "why#y")], template=template)


def test_chats_that_are_too_long_are_named_and_never_cut(start, kept, caplog):
    limits = "data.max_prompt_length=8 data.max_response_length=3"
    assert kept(start([chat("xx", "yy"), chat("xxx", "y"), chat("x", "yyy")], limits)) == ["u:xx<end>\na:[yy<end>]"]
    assert "algorithm.protect_transcripts: 2 chats exceed" in caplog.text
    assert "line 2: a prompt of 9 tokens" in caplog.text and "line 3: a prompt of 7 tokens, and 4 after" in caplog.text
    with pytest.raises(RetainError, match=r"No chat fits within data\.max_prompt_length=8"):
        start([chat("xxx", "y")], limits, name="other")


def test_they_hold_their_first_probabilities_with_no_floor_through_a_resume_and_a_new_reward(start, tmp_path):
    chats = [chat("x", "y", "x", "y", data_source="small talk"), chat("p", "q")]
    settings = "algorithm.anchor_weight=2 algorithm.anchor_floor=0.5 algorithm.protect_row_share=1"
    settings += " algorithm.anchor_row_share=0.25"
    run = start(chats, settings)
    own = step(run, 0.8, rewards=[1] * 2 * N)
    assert len(own) == 2 and not any("transcript" in replay.key for replay in own)  # the floor acts on successes alone

    resumed = start(
        chats, f"{settings} algorithm.success_threshold=0.5 algorithm.on_reward_change=drop", resume=1, name="next"
    )
    replays = {replay.key.partition("|")[0]: replay.advantages for replay in step(resumed, 0.2)}
    slipped = 2 * UNIT * 0.75
    assert replays.keys() == {"chat", "small talk"}
    assert replays["chat"] == pytest.approx([slipped] * 2)
    assert replays["small talk"] == pytest.approx([slipped] * 2 + [0] * 8 + [slipped] * 2)
    metrics = resumed.run.reporter.metrics()
    assert [metrics[f"retain/protected/{source}/slip"] for source in replays] == pytest.approx([0.75, 0.75])


def test_a_chat_that_left_its_file_is_let_go_and_an_earlier_stages_stay(start, kept, caplog):
    step(start([chat("a", "b"), chat("c", "d"), chat("e", "f", data_source="earlier")]), 0.8)
    resumed = start([chat("c", "d")], resume=1, name="next")
    assert kept(resumed) == ["u:c<end>\na:[d<end>]", "u:e<end>\na:[f<end>]"]
    assert "1 rows of transcripts that the memory held are no longer protected" in caplog.text


EVERY_ROW = "algorithm.anchor_weight=2 algorithm.protect_row_share=10"


def slips(run, probability):
    """Of every protected row, in a step under a policy that gives each token this probability."""
    step(run, probability)
    kept = run.run.memory.kept
    return [kept.entry(key).slip for key in kept if key in run.run.memory.protected]


@pytest.fixture
def set_day(monkeypatch):
    def to(*day):
        monkeypatch.setattr(
            "transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: datetime(*day))
        )

    return to


@pytest.mark.parametrize(
    "change",
    [{}, {"template": TEMPLATE}, {"file": "moved/renamed.parquet"}],
    ids=["the day", "and the template", "and the file"],
)
def test_a_chat_keeps_its_first_probabilities_whatever_else_changes(start, kept, set_day, change):
    chats = list(map(json.loads, (INPUTS / "chats/dated_template_resume.jsonl").read_text().splitlines()))
    dated = {"template": (INPUTS / "chats/dated_template_resume.jinja").read_text()}
    set_day(2026, 9, 30)
    first = start(chats, EVERY_ROW, **dated)
    step(first, 0.8)
    set_day(2026, 10, 1)
    resumed = start(chats[::-1], EVERY_ROW, resume=1, name="next", **dated | change)
    assert kept(resumed) == kept(first) and "30 Sep 2026" in kept(resumed)[0]
    assert slips(resumed, 0.2) == pytest.approx([0.75] * 2)
    assert f"retain/protected/{'renamed' if 'file' in change else 'chat'}/slip" in resumed.run.reporter.metrics()


def test_the_keys_that_checkpoints_store_follow_their_recipe(start):
    outline = '[[["user", false, 1, 0, []], ["assistant", true, 2, 0, []]], {"enable_thinking": true}]'
    digest = hashlib.sha256(f"{outline}xyz".encode()).hexdigest()[:16]
    run = start([chat("x", "yz", enable_thinking=True, data_source="a|b")])
    assert list(run.run.memory.kept) == [f"a/b|transcript|{digest}.0"]


def test_a_reply_that_is_marked_later_is_let_go_whatever_its_file_is_called(start, kept):
    chats = [chat("a", "b"), chat("c", "bad", data_source="other"), chat("d", "bad", "e", "f")]
    step(start(chats), 0.8)
    chats[1]["label"] = chats[2]["messages"][1]["loss"] = False
    resumed = start(chats, file="marked.jsonl", resume=1, name="next")
    assert kept(resumed) == ["u:a<end>\na:[b<end>]", "u:d<end>\na:bad<end>\nu:e<end>\na:[f<end>]"]


@pytest.mark.parametrize("file", ["chat/train.jsonl", "code/train.jsonl"], ids=["name", "path"])
def test_an_earlier_stages_chats_stay_beside_a_file_of_the_same(start, tmp_path, file):
    step(start([chat(f"q{number}", "a") for number in range(50)], file=file), 0.8)
    (tmp_path / "run").rename(tmp_path / "stage_1")
    code = [chat(f"code{number}", "b") for number in range(5)]
    carrying = f"{EVERY_ROW} algorithm.memory_bank_init_path={tmp_path}/stage_1/global_step_1"
    assert slips(start(code, carrying, file="code/train.jsonl"), 0.4) == pytest.approx([0.5] * 50 + [0] * 5)
    resumed = start(code, carrying, file="code/train.jsonl", resume=1, name="next")
    assert slips(resumed, 0.2) == pytest.approx([0.75] * 50 + [0.5] * 5)


def test_a_sample_is_announced_and_a_resume_writes_no_chat_again(start, caplog, monkeypatch):
    chats = [chat(f"q{number}", "a") for number in range(30)]
    step(start(chats, "algorithm.protect_max_chats=4"), 0.8)
    assert "hold 30 chats. A fixed sample of 4 is taken" in caplog.text
    monkeypatch.setattr("retain_grpo.chats.rows.reply_at", None)
    resumed = start(chats, f"{EVERY_ROW} algorithm.protect_max_chats=2 data.seed=5", resume=1, name="next")
    assert slips(resumed, 0.2) == pytest.approx([0.75] * 4)


def test_what_release_0_3_protected_resumes_on_a_later_day(start, kept, tmp_path, monkeypatch, caplog):
    """That release wrote the sample, on 30 September 2026, with a policy that gave every token 0.8."""
    shutil.copytree(SAMPLES / "release_0.3.0", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    *chats, _taken_out = map(json.loads, (tmp_path / "run/chat.jsonl").read_text().splitlines())
    settings = f"{EVERY_ROW} algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)}"
    options = {"overrides": f"{settings} algorithm.on_reward_change=keep", "template": DATED}
    resumed = start(chats, resume=1, **options)
    then, now = "30 September 2026\n", f"{datetime.now():%d %B %Y}\n"
    assert kept(resumed)[2:] == [
        f"{then}u:1*3<end>\na:[3<end>]",
        f"{then}u:11*3<end>\na:[33<end>]",
        f"{then}u:hi<end>\na:[ho<end>]\nu:and?<end>\na:[so<end>]",
        f"{then}u:9*6<end>\na:56<end>\nu:no<end>\na:[54<end>]",  # the release protected both replies
        f"{now}s:loud<end>\nu:q<end>\na:[r<end>]",  # and it left out this system prompt
    ]
    assert "2 rows of transcripts that release 0.3.0 stored are let go" in caplog.text
    assert slips(resumed, 0.4) == pytest.approx([0.5] * 6 + [0])
    assert slips(start(chats, resume=2, name="next", **options), 0.2) == pytest.approx([0.75] * 6 + [0.5])


def test_a_later_stage_keeps_all_that_release_0_3_protected(start, tmp_path):
    folder = shutil.copytree(SAMPLES / "release_0.3.0", tmp_path / "stage_1") / "global_step_1"
    carrying = f"{EVERY_ROW} algorithm.on_reward_change=keep algorithm.memory_bank_init_path={folder}"
    assert slips(start([chat("3", "3")], carrying, template=DATED), 0.4) == pytest.approx([0.5] * 8 + [0])
    assert slips(start([chat("3", "3")], carrying, resume=1, name="next"), 0.2) == pytest.approx([0.75] * 8 + [0.5])


def test_those_rows_find_their_chats_whenever_their_file_is_named_again(start, tmp_path):
    folder = shutil.copytree(SAMPLES / "release_0.3.0", tmp_path / "stage_1") / "global_step_1"
    carrying = f"{EVERY_ROW} algorithm.on_reward_change=keep algorithm.memory_bank_init_path={folder}"
    step(start([chat("3", "3")], carrying, file="code.jsonl"), 0.4)
    resumed = start([chat("1*3", "3")], carrying, template=DATED, resume=1, name="next")
    assert sorted(slips(resumed, 0.2)) == pytest.approx([0.5] + [0.75] * 8)


def test_what_release_0_2_protected_resumes_with_its_first_log_probabilities(launch, tmp_path):
    shutil.copytree(SAMPLES / "release_0.2.0" / "run", tmp_path / "run")
    protecting = f"algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD[:1])}"
    run = launch(numbered(4), overrides=f"{GRPO} {EVERY_ROW} {protecting} algorithm.on_reward_change=keep", resume=2)
    (replay,) = [each for each in step(run.begin(2), np.exp(-1)) if each.key.startswith("old|")]
    assert run.run.memory.kept.entry(replay.key).slip == pytest.approx(np.mean(1 - np.exp([0.5 - 1, 0.25 - 1])))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("algorithm.anchor_weight=0", "anchor_weight must not be 0"),
        ("algorithm.anchor_floor=0.1", "would do nothing"),
        ("algorithm.protect_transcripts=absent.jsonl", "absent.jsonl, which is not a file"),
    ],
)
def test_settings_that_cannot_act_on_them_are_refused(start, setting, cause):
    with pytest.raises(RetainError, match=cause):
        start([chat("x", "y")], setting)


def test_the_report_and_kept_show_them(start, report, cli, tmp_path):
    run = start([chat("x", "y")])
    step(run, 0.8)
    step(run, 0.4)
    ((source,),) = [each["protected"] for each in report(tmp_path / "run")]
    assert (source["source"], source["prompts"], source["never_solved"]) == ("chat", 1, 0)
    assert source["slip"] == pytest.approx(0.5)
    status, listed, _ = cli("kept", tmp_path / "run" / "global_step_2", "list")
    assert status == 0 and "chat|transcript|" in listed and "nan" not in listed


def test_the_report_asks_neither_for_their_data_nor_to_validate_on_them(start, cli, tmp_path):
    step(start([chat("x", "y")]), 0.8, rewards=(1, 0) * N)
    data = write_rows(tmp_path / "train.parquet", ROWS)
    status, _, said = cli("report", tmp_path / "run", "--data", data, "--output", tmp_path / "report.html")
    assert status == 0 and "are transcripts, which have no reward" in said
    assert "none of the --data" not in said and "never checked" not in said
