"""The benchmark's small transformer as a GPT-2 of transformers, which has the same layers, and which verl can train."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.common.transformer import HEAD_WIDTH, Transformer

_POSITIONS = 1024  # verl wants room for its longest prompt. The policy's own come first, and the rest are never read
_LAYER_NAMES = {
    "project.0": "ln_1",
    "project.1": "attn.c_attn",
    "mix": "attn.c_proj",
    "feed.0": "ln_2",
    "feed.1": "mlp.c_fc",
    "feed.3": "mlp.c_proj",
}


class GPT2ForCausalLM(GPT2LMHeadModel):
    """A saved model records its class's name, and verl loads the head only of one whose name ends so."""


def as_gpt2(policy: Transformer, token_ids: list[int], vocabulary: int) -> GPT2LMHeadModel:
    """The `policy`, less the bias of its outputs, which GPT-2 lacks and which hardly changes a pass rate.

    `token_ids` has the new id of each of its tokens, all of which it must be able to write.
    """
    width = policy.tokens.embedding_dim
    heads = width // HEAD_WIDTH
    ours = policy.state_dict()

    def rows_of(name: str, count: int, places: list[int]) -> torch.Tensor:
        return torch.zeros(count, width).index_copy(0, torch.tensor(places), ours[name])

    weights = {
        "transformer.wte.weight": rows_of("tokens.weight", vocabulary, token_ids),
        "transformer.wpe.weight": rows_of("positions", _POSITIONS, list(range(len(policy.positions)))),
        "transformer.ln_f.weight": ours["head.0.weight"],
        "transformer.ln_f.bias": ours["head.0.bias"],
        "lm_head.weight": rows_of("head.1.weight", vocabulary, token_ids),
    }
    for layer in range(len(policy.blocks)):
        for own, theirs in _LAYER_NAMES.items():
            for part in ("weight", "bias"):  # GPT-2 holds a matrix transposed
                weights[f"transformer.h.{layer}.{theirs}.{part}"] = ours[f"blocks.{layer}.{own}.{part}"].t()

    settings = {
        "vocab_size": vocabulary,
        "n_positions": _POSITIONS,
        "n_embd": width,
        "n_inner": 2 * width,
        "n_layer": len(policy.blocks),
        "n_head": heads,
        "num_key_value_heads": heads,  # which verl reads from every model
        "activation_function": "relu",
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": token_ids[policy.end],
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    }
    model = GPT2ForCausalLM(GPT2Config.from_dict(settings))
    model.load_state_dict(weights)
    return model
