"""A tiny Qwen2-VL and Qwen3.5, and prompts with images. None of it needs torchvision, which is tied to one torch."""

import io
import zlib

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    Qwen2VLConfig,
    Qwen2VLProcessor,
    Qwen3_5Config,
    Qwen3VLProcessor,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from verl.utils.dataset.rl_dataset import RLHFDataset

from support.scripted import row

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '" + "".join(SPECIAL[:3]) + "' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% endfor %}"
)
PIXELS_PER_TOKEN = 4  # along a side
SETTINGS = [
    "+ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=support.vision.drop_the_video_processor",
    "data.custom_cls.path=pkg://support.vision",
    "data.custom_cls.name=PlainImages",
    "data.max_prompt_length=32",
]


def drop_the_video_processor():
    for processor in (Qwen2VLProcessor, Qwen3VLProcessor):
        processor.get_attributes = classmethod(lambda _cls: ["image_processor", "tokenizer"])


class PlainImages(RLHFDataset):
    """verl's own way to find a prompt's images needs qwen-vl-utils, and that needs torchvision."""

    @classmethod
    async def process_multi_modal_info(cls, messages, image_patch_size, config):
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        return [part["image"].convert("RGB") for part in parts if part["type"] == "image"] or None, None, None


def write_model(folder, text_model, qwen3_5=False):
    """Returns the processor. The tokenizer is `text_model`'s, with the tokens for images added."""
    drop_the_video_processor()
    tokenizer = AutoTokenizer.from_pretrained(text_model)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    tokenizer.chat_template = TEMPLATE
    start, image, end, video = special = tokenizer.convert_tokens_to_ids(SPECIAL)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer), "rope_parameters": rope, "initializer_range": 0.2}
    text |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
    # Under RayPPOTrainer, verl's count of FLOPs reads these two, which only later Qwen models have.
    vision |= {"intermediate_size": 1, "out_hidden_size": 1}
    if qwen3_5:
        text |= {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
        text |= {
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        }
        vision |= {"out_hidden_size": 32, "num_position_embeddings": 16}
    config = (Qwen3_5Config if qwen3_5 else Qwen2VLConfig)(
        text_config=text,
        vision_config=vision,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # one feature is the same after any text, and rules out the tokens for images
        model.get_input_embeddings().weight[:, 0] = 1
        for layer in model.model.language_model.layers:
            attention = layer.self_attn.o_proj if hasattr(layer, "self_attn") else layer.linear_attn.out_proj
            attention.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[special, 0] = -1000
    model.generation_config.eos_token_id = list(range(1, 103, 2))  # so that responses end, and can be kept
    model.save_pretrained(folder)
    images = Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=1024)
    processor = (Qwen3VLProcessor if qwen3_5 else Qwen2VLProcessor)(images, tokenizer, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    return processor


def picture(text, tokens):
    """Noise that depends on both arguments, two tokens high and `tokens` in all."""
    shape = (2 * PIXELS_PER_TOKEN, tokens // 2 * PIXELS_PER_TOKEN, 3)
    return Image.fromarray(np.random.default_rng([zlib.crc32(text.encode()), tokens]).integers(0, 256, shape, np.uint8))


def row_with_image(text, truth, tokens, source="scripted", index=0):
    file = io.BytesIO()
    picture(text, tokens).save(file, "PNG")
    return row(f"<image>{text}", truth, source, index=index, text=text) | {"images": [{"bytes": file.getvalue()}]}


@torch.no_grad()
def log_probs(processor, row, model, picture_of=None):
    """Those of an actor's `row` by transformers' own forward pass, which works out the positions itself."""
    ids = torch.tensor([[*row.prompt_ids, *row.response_ids]])
    is_image = (ids == processor.image_token_id).int()
    image = picture(picture_of or row.prompt, int(is_image.sum()))
    inputs = {**processor.image_processor([image], return_tensors="pt"), "mm_token_type_ids": is_image}
    scores = model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(dim=-1)
    return scores.gather(1, ids[0, 1:, None])[len(row.prompt_ids) - 1 :, 0]
