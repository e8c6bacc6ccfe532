"""Which kept responses have the images that they need."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager
from verl import DataProto
from verl.utils import hf_processor
from verl.utils.seqlen_balancing import rearrange_micro_batches
from verl.utils.tensordict_utils import chunk_tensordict, maybe_fix_3d_position_ids

from retain_grpo import RetainError
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.training.adapters.padded import rearranged
from retain_grpo.training.adapters.positions import mend_positions
from retain_grpo.training.step.actor_batch import AddedRow
from retain_grpo.training.step.media import Media
from support import vision


@pytest.fixture
def media(configure, tiny_model, tmp_path):
    """For a run whose one prompt, "here", is text alone."""
    vision.write_model(tmp_path, tiny_model)
    processor = hf_processor(str(tmp_path))
    data = SimpleNamespace(prompts={"here": None}, row=lambda _key: {"raw_prompt": [{"role": "user", "content": "a"}]})
    return Media(configure(), data, processor.tokenizer, processor), processor.image_token_id


def kept_with(**prompts):
    kept = KeptResponses()
    for key, prompt_ids in prompts.items():
        kept.keep(key, KeptResponse.of(prompt_ids, [7, 1]))
    return kept


def test_a_response_that_holds_a_tools_image_is_told_from_one_whose_prompt_holds_an_image(media):
    media, image = media
    assert media.in_response(KeptResponse.of([5], [7, image, 1]))
    assert not media.in_response(KeptResponse.of([image, 5], [7, 1]))


def test_an_earlier_stages_text_is_replayed_and_its_images_are_asked_for(media):
    media, image = media
    kept = kept_with(earlier=[5, 6])
    media.check_carried(kept)
    (inputs,) = media.inputs_of([kept["earlier"]])
    assert inputs.position_ids.tolist() == [[0, 1, 2, 3]] * 4 and "pixel_values" not in inputs.multi_modal_inputs
    with pytest.raises(RetainError, match=r"1 kept responses, such as that of earlier.*algorithm\.protect_files"):
        media.check_carried(kept_with(earlier=[image, 6], here=[image, 6]))


def test_an_image_that_the_agent_loop_added_is_not_left_out_in_silence(media):
    media, image = media
    with pytest.raises(RetainError, match="agent loop gave here an image"):
        media.inputs_of([kept_with(here=[image, 6])["here"]])


def test_in_a_padded_batch_each_row_has_its_own_image_and_positions(configure, tiny_model, tmp_path):
    vision.write_model(tmp_path, tiny_model)
    processor = hf_processor(str(tmp_path))
    image = vision.picture("own", tokens=4)
    rows = {"here": {"raw_prompt": [{"role": "user", "content": [{"type": "image", "image": image}]}]}}
    data = SimpleNamespace(prompts=rows, row=rows.get)
    media = Media(configure(*vision.SETTINGS), data, processor.tokenizer, processor)
    start, pad, end, _ = processor.tokenizer.convert_tokens_to_ids(vision.SPECIAL)
    kept = kept_with(here=[start, *[pad] * 4, end])["here"]

    widths = {"prompts": 8, "responses": 3, "response_mask": 3, "input_ids": 11, "attention_mask": 11}
    tensors = {name: torch.ones(1, width, dtype=torch.int64) for name, width in widths.items()}
    another = {"pixel_values": torch.zeros(16, 24)}
    like = DataProto.from_dict(
        tensors | {"position_ids": torch.ones(1, 4, 11, dtype=torch.int64)},
        {"multi_modal_inputs": np.array([another]), "uid": np.array(["real"], dtype=object)},
    )
    batch = rearranged(like, [1, 2], [AddedRow.to_score(kept), AddedRow.filler(1, tokens=4)], 0, media)

    own, none = batch.non_tensor_batch["multi_modal_inputs"]
    assert own["pixel_values"].equal(processor.image_processor([image], return_tensors="pt")["pixel_values"])
    assert none == {} and like.non_tensor_batch["multi_modal_inputs"][0] is another
    # Text, time, height and width, for an image of 2 by 2 tokens after one of text.
    assert batch.batch["position_ids"][0, :, 2:10].tolist() == [
        [0, 1, 2, 3, 4, 5, 6, 7],
        [0, 1, 1, 1, 1, 3, 4, 5],
        [0, 1, 1, 2, 2, 3, 4, 5],
        [0, 1, 2, 1, 2, 3, 4, 5],
    ]


@pytest.mark.parametrize("lengths", [[7], [7, 7, 7], [4, 4], [2, 2], [5, 9]])
def test_a_ranks_four_rows_of_positions_reach_its_micro_batches_whatever_the_lengths(lengths):
    positions = [torch.randperm(4 * length).view(4, length) for length in lengths]
    pack = AsyncSimpleStorageManager._pack_field_values
    columns = {"input_ids": pack([each[0] for each in positions]), "position_ids": pack(positions)}
    batch = mend_positions(TensorDict(columns, len(lengths)))
    maybe_fix_3d_position_ids(batch)  # as verl's engines do

    (dynamic,), (order,) = rearrange_micro_batches(batch, max_token_len=100)
    assert dynamic["position_ids"].values().equal(torch.cat([positions[row] for row in order], dim=1))
    for static, expected in zip(chunk_tensordict(batch, len(lengths)), positions, strict=True):
        assert static["position_ids"].values().equal(expected)
