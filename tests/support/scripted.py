"""Prompts whose chance of a reward is set by the test, and the reward function that verl calls for them."""

import json
import os
import time
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def row(text, /, truth="4", source="scripted", **extra_info):
    """`truth` is the number of eighths of all responses that are right, then any faults: "4 nan"."""
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": text}],
        "reward_model": {"ground_truth": truth},
        "extra_info": extra_info or None,
    }


def write_rows(path, rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), path)
    return path


def write_prompts(path, truths, letter="p", source="scripted"):
    texts = [f"{letter}{index:02}:" for index in range(len(truths))]
    rows = [row(text, truths[index], source, index=index, text=text) for index, text in enumerate(texts)]
    return write_rows(path, rows)


def score(text, truth, response):
    eighths, *faults = truth.split()
    draw, fault = divmod(zlib.crc32(f"{text}{response}".encode()) % 32, 4)
    if "broken" in faults or (fault == 0 and "crash" in faults):
        raise RuntimeError("a scripted failure")
    if fault == 0 and {"nan", "none"} & set(faults):
        return float("nan") if "nan" in faults else None
    right = float(draw < int(eighths))
    if "shaped" in faults:  # never above 0.75, and a wrong answer earns a little too
        return {"score": 0.6 * right + 0.05 * fault, "acc": bool(right), "sound": "unsound" not in faults}
    return 4 * right - 2 - fault / 4 * (1 - right) if "wide" in faults else right


def compute_score(solution_str, ground_truth, extra_info, **_):
    reward = score(extra_info["text"], ground_truth, solution_str)
    if "PROBE_FOLDER" in os.environ:
        log = Path(os.environ["PROBE_FOLDER"], "rewards.jsonl")
        if extra_info["text"] == os.environ.get("PROBE_HANG_ON_PROMPT"):
            log.with_name("hanging").touch()
            time.sleep(600)
        with log.open("a") as stream:
            stream.write(
                json.dumps([extra_info["text"], reward["score"] if isinstance(reward, dict) else reward]) + "\n"
            )
    return reward
