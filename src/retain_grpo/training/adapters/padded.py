"""Reads rollouts from `RayPPOTrainer`'s padded batch, and makes our rows in its form.

Prompts are padded on the left and responses on the right, each to one width for the whole run.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from verl import DataProto

from retain_grpo.core.kept import KeptResponse
from retain_grpo.data.prompts import KEY_COLUMN
from retain_grpo.training.step.actor_batch import AddedRow
from retain_grpo.training.step.media import Media
from retain_grpo.training.step.rollouts import Rollouts


def read_rollouts(batch: DataProto, scores: str, policy_mask: torch.Tensor | None = None) -> Rollouts:
    """The batch's rollouts, one for each row. `scores` names the tensor that holds the task scores.

    `policy_mask`, (rows, response width), marks the tokens that the policy wrote, if `response_mask` no longer does.
    """
    columns = {name: batch.non_tensor_batch[name].tolist() for name in batch.meta_info.get("reward_extra_keys", ())}
    return Rollouts(
        keys=batch.non_tensor_batch[KEY_COLUMN].tolist(),
        rewards=batch.batch[scores].sum(dim=-1).double().cpu().numpy(),
        reward_info=[{name: column[row] for name, column in columns.items()} for row in range(len(batch))],
        fetch=partial(_fetch, batch, batch.batch["response_mask"] if policy_mask is None else policy_mask),
        response_tokens=batch.batch["attention_mask"][:, batch.batch["prompts"].shape[1] :].sum(dim=1).cpu().numpy(),
    )


def _fetch(batch: DataProto, policy_mask: torch.Tensor, rows: list[int]) -> list[KeptResponse | None]:
    tensors = batch.batch
    width = tensors["prompts"].shape[1]
    responses: list[KeptResponse | None] = []
    for row in rows:
        present = tensors["attention_mask"][row].bool()
        in_response = present[width:]
        prompt_ids = tensors["prompts"][row][present[:width]]
        response_ids = tensors["responses"][row][in_response]
        mask = policy_mask[row][in_response]
        responses.append(KeptResponse.of(prompt_ids, response_ids, loss_mask=mask) if mask.any() else None)
    return responses


def padded_rows(rows: Sequence[AddedRow], like: DataProto, pad_token: int, media: Media) -> DataProto:
    """Our `rows` as a padded batch with the columns and the widths of `like`.

    The columns that the actor reads are filled from `rows`. The others repeat the first row of `like`.
    """
    batch = like.select_idxs([0] * len(rows))
    batch.meta_info = dict(like.meta_info)
    tensors = batch.batch
    width = tensors["prompts"].shape[1]
    tensors["input_ids"].fill_(pad_token)
    tensors["attention_mask"].zero_()
    for number, row in enumerate(rows):
        response = row.response
        span = slice(width - len(response.prompt_ids), width + len(response.response_ids))
        tensors["input_ids"][number, span] = torch.from_numpy(
            np.concatenate([response.prompt_ids, response.response_ids])
        )
        tensors["attention_mask"][number, span] = 1
        for name, values in row.response_fields().items():
            if name in tensors:
                tensors[name][number] = 0
                tensors[name][number, : len(values)] = values
    tensors["prompts"] = tensors["input_ids"][:, :width].clone()
    tensors["responses"] = tensors["input_ids"][:, width:].clone()
    positions = (tensors["attention_mask"].cumsum(dim=-1) - 1).clamp(min=0)
    # A vision-language model has several position rows, all alike for text.
    tensors["position_ids"][:] = positions if tensors["position_ids"].dim() == 2 else positions[:, None]
    # To verl, rows with one uid have one prompt.
    batch.non_tensor_batch["uid"] = np.array([f"kept{number}" for number in range(len(rows))], dtype=object)
    if "multi_modal_inputs" in batch.non_tensor_batch:
        for number, inputs in enumerate(media.inputs_of([row.response for row in rows])):
            batch.non_tensor_batch["multi_modal_inputs"][number] = {} if inputs is None else inputs.multi_modal_inputs
            if inputs is not None:
                tensors["position_ids"][number][..., tensors["attention_mask"][number].bool()] = inputs.position_ids
    return batch
