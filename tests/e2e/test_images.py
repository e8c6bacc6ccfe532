"""Replay and skipping with a tiny vision-language model, against transformers' own forward pass."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from support import anchored, vision
from support.runs import Run
from support.scripted import write_rows

pytestmark = pytest.mark.slow

# Text, truth, and the image's tokens. The last two differ only in their image.
TRAINING = [("a:", "8", 4), ("b:", "4", 4), ("c:", "4", 6), ("d:", "0", 8), ("f:", "4", 6), ("g:", "2", 4)]
TRAINING += [("twin:", "6", 4), ("twin:", "6", 6)]
PROTECTED = [("e0:", "8", 4), ("e1:", "8", 4), ("e2:", "8", 8)]


@pytest.mark.parametrize("trainer", ["trainer.use_v1=true", "trainer.use_v1=false"])
def test_a_kept_row_sees_the_image_of_its_own_prompt(one_node, tiny_model, tmp_path, trainer):
    processor = vision.write_model(tmp_path / "model", tiny_model)
    data = write_rows(tmp_path / "prompts.parquet", [vision.row_with_image(*each) for each in TRAINING])
    protected = write_rows(tmp_path / "e.parquet", [vision.row_with_image(*each, "earlier") for each in PROTECTED])
    settings = [*anchored.settings(protected), *vision.SETTINGS, "data.max_response_length=24", trainer]
    run = Run(one_node, tmp_path / "model", processor.tokenizer, data, tmp_path / "run", settings).train()

    @torch.no_grad()
    def log_probs(row, model, picture_of=None):
        ids = torch.tensor([[*row.prompt_ids, *row.response_ids]])
        is_image = (ids == processor.image_token_id).int()
        image = vision.picture(picture_of or row.prompt, int(is_image.sum()))
        inputs = {**processor.image_processor([image], return_tensors="pt"), "mm_token_type_ids": is_image}
        scores = model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(dim=-1)
        return scores.gather(1, ids[0, 1:, None])[len(row.prompt_ids) - 1 :, 0]

    policies = anchored.policies_of(run, AutoModelForImageTextToText)
    replayed = anchored.assert_anchors_and_skips(run, policies, log_probs)
    row = next(row for row in replayed if row.prompt.startswith("e"))
    assert (log_probs(row, policies[1]) - log_probs(row, policies[1], "another")).abs().max() > 0.01
    assert run.metrics[1]["training/rollout_probs_diff_max"] < 1e-4, "the rollout server did not see the images"
    assert len(run.prompts) == len(TRAINING) + len(PROTECTED)
