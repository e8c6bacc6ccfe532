"""What a launch and `doctor` say of whether validation can show that protection holds."""

import json
import logging

import pytest

from support.launches import ANCHORS, GRPO, numbered
from support.scripted import row, write_rows

OLD = [row(f"What is {number} + 3?", "4", "old", index=number) for number in range(4)]
UNSEEN = [row(f"What is 1{number} + 3?", "4", "old", index=number) for number in range(4)]
UNCOVERED = "No validation covers the protected prompts of 'old'."
MAIN_PPO = (
    "python -m verl.trainer.main_ppo actor_rollout_ref.rollout.n=4 data.train_batch_size=2 "
    "reward.custom_reward_function.path=pkg://support.scripted"
)
LONG = "Think it through with care. " * 20


def changed(each, system=None, **columns):
    turns = [{"role": "system", "content": system}] if system else []
    return each | {"prompt": [*turns, *each["prompt"]]} | columns


def about_validation(warnings):
    return [message for message in warnings if "alidation" in message or "val_files" in message]


@pytest.fixture
def said(launch, cli, caplog, tmp_path):
    """A launch's warnings about validation as one text, once `doctor` has given just the same."""

    def warnings(validation, overrides="", protect=None, train=None, asks_doctor=True):
        settings = f"{GRPO} data.val_files={write_rows(tmp_path / 'val.parquet', validation)} trainer.test_freq=5"
        if protect:
            settings += f" algorithm.protect_files={write_rows(tmp_path / 'protected.parquet', protect)}"
        settings += f" {overrides}"
        caplog.clear()
        launch(train or numbered(4), overrides=settings, name="later")
        logged = about_validation(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
        if asks_doctor:
            same = f"data.train_files={tmp_path}/0.parquet trainer.default_local_dir={tmp_path}/other"
            _, shown, _ = cli("doctor", "--json", "--", f"{MAIN_PPO} {same} {settings}")
            report = json.loads(shown)
            assert (about_validation(report["warnings"]), report["errors"]) == (logged, [])
        return "\n".join(logged)

    return warnings


def test_other_prompts_of_each_protected_source_get_no_word(said):
    assert said(UNSEEN, protect=OLD) == ""


def test_a_run_that_protects_nothing_gets_no_word(said):
    assert said(numbered(4), f"{ANCHORS} trainer.test_freq=-1") == ""


def test_only_the_source_that_validation_lacks_is_named(said):
    warnings = said(UNSEEN, protect=[*OLD, row("Sort it.", "4", "code", index=0)])
    assert warnings.startswith("No validation covers the protected prompts of 'code'.") and "'old'" not in warnings


def test_validation_that_never_runs_covers_nothing(said):
    warnings = said(UNSEEN, "trainer.test_freq=0", protect=OLD)
    assert "test_freq=0, no validation runs in training, so none covers the protected prompts of 'old'" in warnings


def test_a_source_is_not_covered_by_its_own_protected_prompts(said):
    warnings = said(OLD, protect=OLD)
    assert "themselves: 4 of its 4 of 'old'." in warnings and UNCOVERED in warnings


def test_a_question_is_known_under_another_source_index_system_prompt_or_spelling_of_its_answer(said):
    validation = [
        changed(OLD[0], data_source="test"),
        changed(OLD[1], extra_info={"index": 99}),
        changed(OLD[2], system="Be brief."),
        changed(OLD[3], reward_model={"ground_truth": "4.0"}),
        *UNSEEN,
    ]
    warnings = said(validation, protect=OLD)
    assert "themselves: 3 of its 7 of 'old', 1 of its 1 of 'test'." in warnings and UNCOVERED not in warnings


def test_questions_that_share_their_end_their_users_turn_or_all_but_an_image_are_not_confused(said):
    def questions(first):
        rows = []
        for number in (first, first + 1):
            rows.append(row(f"{number}. {LONG}", "4", "old", index=0))
            rows.append(changed(row("Go on.", str(number), "old", index=0), system=f"Count from {number}."))
            rows.append(row("<image>What is it?", "4", "old", index=0) | {"images": [{"bytes": bytes([number])}]})
        return [{"images": None} | each for each in rows]

    # The second of each kind is in both.
    assert "themselves: 3 of its 6 of 'old'." in said(questions(1), protect=questions(0))


def test_only_the_rows_that_verl_validates_on_count(said):
    assert UNCOVERED in said([OLD[0], *UNSEEN], "data.val_max_samples=1 data.shuffle=false", protect=OLD)


def test_a_launch_counts_no_row_that_verl_drops_as_too_long(said):
    validation = [*numbered(1), row(LONG, "4", "old", index=0)]
    limit = "data.filter_overlong_prompts=true data.max_prompt_length=100"
    assert UNCOVERED in said(validation, limit, protect=OLD, asks_doctor=False)


def test_a_custom_dataset_class_gives_the_questions(said, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pandas, torch\n"
        "class Mine(torch.utils.data.Dataset):\n"
        "    def __init__(self, data_files, **_):\n"
        "        path = data_files if isinstance(data_files, str) else data_files[0]\n"
        "        self.rows = pandas.read_parquet(path).to_dict('records')\n"
        "    def __len__(self):\n"
        "        return len(self.rows)\n"
        "    def __getitem__(self, number):\n"
        "        text = self.rows[number]['prompt'][0]['content'].lower()\n"
        "        return self.rows[number] | {'raw_prompt': [{'role': 'user', 'content': text}]}\n"
    )
    mine = f"data.custom_cls.path={tmp_path}/mine.py data.custom_cls.name=Mine"
    validation = [row("WHAT IS 0 + 3?", "4", "old", index=7), *UNSEEN]
    assert "1 of its 5 of 'old'" in said(validation, mine, protect=OLD, asks_doctor=False)


def test_the_questions_are_in_the_column_that_prompt_key_names(said):
    def asked(rows):
        return [each | {"chat": each["prompt"], "prompt": OLD[0]["prompt"]} for each in rows]

    warnings = said(asked([OLD[1], *UNSEEN]), "data.prompt_key=chat", protect=asked(OLD), train=asked(numbered(4)))
    assert "1 of its 5 of 'old'" in warnings


def test_validation_that_we_cannot_key_stops_nothing(said):
    warnings = said([changed(OLD[0], extra_info={"index": [1, 2]})], protect=OLD)
    assert "It was not checked whether data.val_files cover" in warnings and "extra_info.index must be" in warnings


def test_doctor_says_so_where_the_validation_files_are_elsewhere(cli, tmp_path):
    files = f"data.train_files={write_rows(tmp_path / 'train.parquet', UNSEEN)} data.val_files=hdfs://far.parquet"
    protection = f"algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)} trainer.test_freq=5"
    status, shown, _ = cli("doctor", "--", f"{MAIN_PPO} {GRPO} {files} {protection}")
    assert status == 0 and "warning: It was not checked whether data.val_files cover" in shown


@pytest.mark.parametrize("resumes", [False, True])
def test_an_earlier_stages_prompts_are_known_by_their_keys_and_the_history(said, launch, tmp_path, resumes):
    texts = [
        "Add 1.",
        "Add 2.",
        f"{LONG} Add 3.",
        f"Add 4. {LONG}",
        f"Add 5. {LONG}",
        "x = 1\nx?",
        "x = 2\nx?",
        "Add 6.",
    ]
    earlier = [row(text, "4", "old", index=number) for number, text in enumerate(texts)]
    first = launch([changed(each, system="Be brief.") for each in earlier], overrides=ANCHORS, batch=8).begin()
    first.train(1)
    first.run.finish(1)
    same = [earlier[0], changed(earlier[1], system="Be kind."), earlier[2], changed(earlier[3], system="Be brief.")]
    others = [row(text, "4", "test", index=0) for text in (f"Add 7. {LONG}", "x?", "dd 6.")]
    start = "algorithm.memory_bank_init_path"
    if resumes:
        start = "trainer.resume_mode=resume_path trainer.resume_from_path"
    warnings = said([*same, *others], f"{ANCHORS} {start}={tmp_path}/run/global_step_1")
    assert "themselves: 4 of its 4 of 'old'." in warnings and UNCOVERED in warnings


def test_transcripts_are_covered_by_scored_prompts_of_their_source_that_they_do_not_hold(said, tmp_path):
    def chat(source, *texts):
        turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
        return {"data_source": source, "messages": turns}

    chats = [chat("old", "Hi.", "Hi.", "What is 0 + 3?", "What is 10 + 3?"), chat("manners", "Thanks.", "Welcome.")]
    protection = f"algorithm.protect_transcripts={write_rows(tmp_path / 'chats.parquet', chats)}"
    repeated, uncovered = said([OLD[0], *UNSEEN], protection).splitlines()
    assert "themselves: 1 of its 5 of 'old'." in repeated
    assert "the protected transcripts of 'manners'." in uncovered and "a reward function can score" in uncovered
