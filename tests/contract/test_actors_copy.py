"""What each adapter reads, allocates and sends to make the actor's copy of the batch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.tensordict_utils import get_tensordict, list_of_dict_to_tensordict

from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.plan import Replay
from retain_grpo.data.keys import Columns
from retain_grpo.data.prompts import KEY_COLUMN
from retain_grpo.training.adapters import queue
from retain_grpo.training.adapters.ray_trainer import _PaddedActor
from retain_grpo.training.step.actor_batch import ActorLayout, AddedRow, BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import score_in_parts

NO_MEDIA = SimpleNamespace(inputs_of=lambda responses: [None] * len(responses))
REPLAY = AddedRow.of_replay(Replay("anchor", "key", KeptResponse.of([7], [8, 9]), np.ones(2), -np.ones(2)), scale=0.5)
FOR_THE_LOSS = {"prompts", "responses", "input_ids", "position_ids", "response_mask", "old_log_probs", "advantages"}
ROWS = 16
WIDTH = 4096


@pytest.fixture
def padded():
    """RayPPOTrainer's batch as its update gets it, with prompts of two tokens. Some columns share a tensor."""
    ids = torch.full((ROWS, 2 + WIDTH), 3)
    scores = torch.ones(ROWS, WIDTH)
    advantages = torch.ones(ROWS, WIDTH)
    tensors = {
        "prompts": ids[:, :2].clone(),
        "responses": ids[:, 2:].clone(),
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "position_ids": torch.arange(2 + WIDTH).repeat(ROWS, 1),
        "response_mask": torch.ones(ROWS, WIDTH, dtype=torch.int64),
        "old_log_probs": -torch.ones(ROWS, WIDTH),
        **dict.fromkeys(["rm_scores", "token_level_scores", "token_level_rewards"], scores),
        **dict.fromkeys(["advantages", "returns"], advantages),
    }
    return DataProto.from_dict(tensors, {"uid": np.array(["real"] * ROWS, dtype=object)})


def actor_of(batch, update_actor=None):
    trainer = SimpleNamespace(
        tokenizer=SimpleNamespace(pad_token_id=0),
        actor_rollout_wg=SimpleNamespace(update_actor=update_actor),
        _retain=SimpleNamespace(media=NO_MEDIA),
    )
    return _PaddedActor(trainer, batch)


LAYOUT = ActorLayout([REPLAY], order=[0, ROWS, *range(1, ROWS)], mini_batch=ROWS + 1)


def test_the_padded_copy_is_allocated_once(padded):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        copy = actor_of(padded).update(LAYOUT, lambda copy: copy)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in recorded.events())
    size = sum(column.nbytes for column in copy.batch.values())
    assert size < allocated < 1.2 * size


def test_the_workers_get_the_padded_copy_without_what_they_never_read(padded, configure):
    sent = {}

    def on_workers(data):
        sent.update(data.items())
        return get_tensordict({}, {"metrics": {"mfu": 0.0}})

    before = padded.batch.clone()
    actor = actor_of(padded, on_workers)
    actor.trainer.config = configure("actor_rollout_ref.rollout.n=1")
    copies = []
    actor.update(LAYOUT, lambda copy: copies.append(copy) or RayPPOTrainer._update_actor(actor.trainer, copy))
    assert {name for name in sent if torch.is_tensor(sent[name])} == {*FOR_THE_LOSS, "attention_mask", "loss_mask"}
    assert set(copies[0].batch.keys()) == FOR_THE_LOSS - {"input_ids", "position_ids"} | {"attention_mask"}
    assert sent["input_ids"][1].tolist() == [7, 8, 9] and sent["position_ids"][1].tolist() == [0, 1, 2]
    assert sent["advantages"][1, :3].tolist() == [0.5, 0.5, 0]
    assert sent["loss_mask"].sum(dim=1).tolist() == [WIDTH, 0, *[WIDTH] * (ROWS - 1)]
    assert (padded.batch == before).all() and set(padded.non_tensor_batch["uid"]) == {"real"}


def test_a_pass_over_kept_responses_has_no_more_rows_than_verls_own():
    passes = []

    def score(rows):
        passes.append(len(rows))
        return [row.response.response_ids for row in rows]

    actor = SimpleNamespace(shape=BatchShape(4, Cut(ranks=2), Cut(ranks=2)), score=score)
    responses = {number: KeptResponse.of([1], [number]) for number in range(10)}
    scores = score_in_parts(actor, np.full(4, 9), AddedRow.filler(1, 2), responses)
    assert passes == [4, 4, 2] and {key: ids.tolist() for key, ids in scores.items()} == {
        key: [key] for key in range(10)
    }


@pytest.fixture
def queued(monkeypatch):
    """A queue that holds one rollout. It records the fields that are asked for, and those that are put."""
    tensors = [*FOR_THE_LOSS, "loss_mask", "rm_scores", "returns", "log_probs", "entropy", "of_a_recipe"]
    objects = {"uid": "a", KEY_COLUMN: "key", "raw_prompt": "text", "extra_fields": {}, "multi_modal_inputs": {}}
    row = list_of_dict_to_tensordict([dict.fromkeys(tensors, torch.ones(2)) | objects | {"acc": 1.0}])
    seen = SimpleNamespace(asked=set(), put=set(), tags={"a_0_0": {"seq_len": 4, "response_len": 2}})

    def get(keys, partition_id, select_fields=None):
        seen.asked.update(select_fields or ())
        return row.select(*select_fields, strict=False) if select_fields else row

    monkeypatch.setattr(queue.tq, "kv_batch_get", get)
    monkeypatch.setattr(queue.tq, "kv_batch_put", lambda fields, **_: seen.put.update(fields.keys()))
    monkeypatch.setattr(queue.tq, "kv_clear", lambda **_: None)
    return seen


def test_our_rows_in_the_queue_hold_only_what_the_actor_may_read(queued):
    with queue.rows_in_queue([REPLAY], queue.batch_of(queued.tags), NO_MEDIA):
        assert queued.put == {*FOR_THE_LOSS, "loss_mask", "of_a_recipe", "uid", "multi_modal_inputs"}


@pytest.mark.parametrize(("reward_fields", "source"), [((), "extra_fields"), (("acc",), "acc")])
def test_rollouts_are_read_from_the_one_field_that_holds_the_reward_functions_keys(queued, reward_fields, source):
    queue.RolloutReader(Columns(), reward_fields).read(queued.tags, step=1)
    assert queued.asked == {KEY_COLUMN, "rm_scores", source}
