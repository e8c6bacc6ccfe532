"""Run by `make test-vllm`: both tools on real vLLM and on transformers, with SmolLM2-135M-Instruct."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from retain_grpo import PromptMemoryBank
from retain_grpo.cpu import on_vllm
from retain_grpo.demo.task import PRODUCTS, write_prompts
from retain_grpo.demo.tiny_model import PASS_THROUGH_TEMPLATE
from support.paths import ROOT

N = 16
TOOLS = ROOT / "tools"
# No prefill may be split: that rewinds a seeded generator, which torch cannot do on a CPU.
ON_CPU = {
    "max_num_batched_tokens": 16384,
    "max_num_seqs": 128,
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 30,
}
ON_LOOPBACK = {
    **on_vllm.server_variables(),
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def rates(tool, backend, folder):
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    output, precompute = folder / f"{backend}.json", tool == "precompute_memory_bank.py"
    flags = {
        "--train_file" if precompute else "--datasets": folder / "products.parquet",
        "--model_dir": model,
        "--output": output,
        "--n": N,
        "--seed": int(precompute),
        "--max_tokens": 5,
        "--gpu_mem": 0.1,
        "--backend": backend,
        "--engine_kwargs": json.dumps(ON_CPU if backend == "vllm" else {}),
        "--chat_template": PASS_THROUGH_TEMPLATE,
        "--reward_fn": "pkg://retain_grpo.demo.reward",
    }
    command = [sys.executable, TOOLS / tool, *(str(word) for flag in flags.items() for word in flag)]
    result = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-20000:]
    if precompute:
        bank = PromptMemoryBank.load(output)
        return np.array([bank.mean(key) for key in bank])
    return np.array([each["c"] / N for each in json.loads(output.read_text())["datasets"]["products"]["per_problem"]])


@pytest.mark.parametrize("tool", ["precompute_memory_bank.py", "eval_passk_final.py"])
def test_pass_rates_agree_within_sampling_error(tool, tmp_path):
    write_prompts(tmp_path / "products.parquet", PRODUCTS[::9])
    vllm, transformers = (rates(tool, backend, tmp_path) for backend in ("vllm", "transformers"))
    pooled = (vllm + transformers) / 2
    variances = 2 * pooled * (1 - pooled) / (N - 0.5)
    error = variances.sum() ** 0.5 / len(pooled)
    print(f"\n{tool}: vLLM {vllm.mean():.3f}, transformers {transformers.mean():.3f}, standard error {error:.3f}")
    assert 0.2 < pooled.mean() < 0.8
    assert abs(vllm.mean() - transformers.mean()) < 3 * error
    assert ((vllm - transformers) ** 2).sum() < 2 * variances.sum(), "the engines differ prompt by prompt"
