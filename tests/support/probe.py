"""Loaded into verl's processes as `model.external_lib`. Records what reaches the actor's update."""

import json
import os
import time
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.workers.engine_workers import TrainingWorker

from retain_grpo.cpu.agent_loop import SeededAgentLoop

_train, _train_batch, _fsync = TrainingWorker.train_mini_batch, TrainingWorker.train_batch, os.fsync
_FIELDS = ("advantages", "old_log_probs", "ref_log_prob", "rollout_log_probs", "rollout_is_weights", "response_mask")


def rows_of(data):
    """Without the padding of RayPPOTrainer's batch."""
    for at in range(len(data)):
        prompt, response = data["prompts"][at], data["responses"][at]
        if not data["prompts"].is_nested:
            present = data["attention_mask"][at].bool()
            prompt, response = prompt[present[: len(prompt)]], response[present[len(prompt) :]]
        assert data["input_ids"][at].tolist() == [*prompt.tolist(), *response.tolist()]
        fields = {name: data[name][at][: len(response)].tolist() for name in _FIELDS if name in data}
        counted = int(data["loss_mask"][at].sum())
        yield {"prompt_ids": prompt.tolist(), "response_ids": response.tolist(), "counted": counted, **fields}


def _record_and_train(self, data):
    """One line for each update: its mini-batches, each a list of rows."""
    self.probed = []
    output = _train(self, data)
    with Path(os.environ["PROBE_FOLDER"], f"actor_{self.rank}.jsonl").open("a") as stream:
        stream.write(json.dumps(self.probed) + "\n")
    return output


def _record_mini_batch(self, data):
    self.probed.append(list(rows_of(data)))
    output = _train_batch(self, data)
    with Path(os.environ["PROBE_FOLDER"], "micro_batch_rows.jsonl").open("a") as stream:
        stream.write(json.dumps(data["micro_batch_size_per_gpu"]) + "\n")
    return output


def _hang_while_writing(descriptor):
    if os.environ["PROBE_HANG_ON_FILE"] in os.readlink(f"/proc/self/fd/{descriptor}"):
        os.ftruncate(descriptor, 40)
        Path(os.environ["PROBE_FOLDER"], "hanging").touch()
        time.sleep(600)
    _fsync(descriptor)


TrainingWorker.train_mini_batch = _record_and_train
TrainingWorker.train_batch = _record_mini_batch
if "PROBE_HANG_ON_FILE" in os.environ:
    os.fsync = _hang_while_writing


@register("several_outputs")
class SeveralOutputs(SeededAgentLoop):
    """Odd sessions put a draft, the character "#", before their answer."""

    async def run(self, sampling_params, **row):
        answer = await super().run(sampling_params, **row)
        draft = answer.model_copy(deep=True)
        draft.response_ids = self.tokenizer.encode("#" * len(answer.response_ids), add_special_tokens=False)
        return [draft, answer] if row["session_id"] % 2 else answer


@ToolParser.register("by_length")
class ByLength(ToolParser):
    """An untrained model writes no JSON. A turn of more than one token counts as a call of the tool."""

    async def extract_tool_calls(self, responses_ids, tools=None):
        calls = [FunctionCall(name="look_up", arguments="{}")] if len(responses_ids) > 1 else []
        return self.tokenizer.decode(responses_ids), calls
