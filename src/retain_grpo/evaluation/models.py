"""What `--model_dir` names: a hub model, a folder, a LoRA adapter or a verl checkpoint. Nothing here loads weights."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from retain_grpo.store.checkpoint import MARKER_FILE
from retain_grpo.util.console import tell
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import read_json

_MERGE_ADVICE = "Merge it, and pass the result: python {} MERGED_DIR"


@dataclass(frozen=True)
class ModelSource:
    """Where a model's weights, tokenizer and any adapter are."""

    weights: str  # a folder or a hub name
    tokenizer: str
    adapter: str | None = None
    adapter_rank: int = 0
    shards: Path | None = None  # an FSDP checkpoint; `weights` then has only its config

    @property
    def identity(self) -> str:
        """The place whose files tell this model from others."""
        return str(self.shards or self.adapter or self.weights)

    @contextmanager
    def loadable(self, trust_remote_code: bool) -> Iterator["ModelSource"]:
        """This model as an engine can load it. verl's merger joins FSDP shards in a temporary folder."""
        if self.shards is None:
            yield self
            return
        tell(f"Merging the FSDP checkpoint {self.shards}.")
        with tempfile.TemporaryDirectory(prefix="retain-grpo-") as folder:
            command = [sys.executable, *_merger("fsdp", self.shards, trust_remote_code), folder]
            merge = subprocess.run(command, capture_output=True, text=True)
            if merge.returncode:
                cause = merge.stderr.strip().rpartition("\n")[2]
                raise RetainError(f"verl's merger failed: {cause}\n{_MERGE_ADVICE.format(shlex.join(command[1:-1]))}")
            yield locate_model(folder)


def locate_model(name: str, trust_remote_code: bool = False) -> ModelSource:
    """Find the model that `name` stands for, or say why it is none.

    `trust_remote_code` only completes the command that an error may advise.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        is_spelt_as_path = name.count("/") > 1 or name.startswith((".", "/", "~"))
        if is_spelt_as_path or folder.exists() or ("/" in name and folder.parent.is_dir()):
            raise RetainError(f"The model folder {name} does not exist.")
        return _hub_model(name)
    if (folder / MARKER_FILE).is_file():
        raise RetainError(f"{folder} holds a whole run. Name one checkpoint in it: {folder}/global_step_<number>")
    if (folder / "actor").is_dir():
        folder /= "actor"
    elif folder.name == "huggingface" and not _has_weights(folder):
        folder = folder.parent
    if (folder / "adapter_config.json").is_file():
        return _with_adapter(folder)
    if (actor := _megatron_actor(folder)) is not None:
        return _megatron_model(actor, trust_remote_code)
    exported = folder / "huggingface"
    shards = any(folder.glob("model_world_size_*.pt"))
    # verl's export of a LoRA run does not load as a plain model.
    if shards and (not _has_weights(exported) or (folder / "lora_train_meta.json").exists()):
        return ModelSource(str(exported), str(exported), shards=folder)
    plain = exported if _has_weights(exported) else folder
    if not _has_weights(plain) or not (plain / "config.json").is_file():
        raise RetainError(f"{folder} is not a model, an adapter or a verl checkpoint: it lacks config.json or weights.")
    model = ModelSource(str(plain), str(plain))
    # verl's merger leaves a LoRA run's base weights in the folder, and what was learnt in this one.
    return _with_adapter(folder / "lora_adapter", model) if (folder / "lora_adapter").is_dir() else model


def load_tokenizer(name: str, chat_template: str | None, trust_remote_code: bool) -> Any:
    """The tokenizer in a folder or on the hub. `chat_template`, Jinja text or a file with some, replaces its own."""
    from transformers import AutoTokenizer

    try:
        if chat_template and "{" not in chat_template:
            chat_template = Path(chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RetainError(f"Cannot read --chat_template {chat_template}: {error}") from None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise RetainError(f"Cannot load the model {name}: {str(error).splitlines()[0]}") from None
    if chat_template:
        tokenizer.chat_template = chat_template
    return tokenizer


def _megatron_actor(folder: Path) -> Path | None:
    """The actor's folder, if `folder` is that of a Megatron checkpoint or holds its model."""
    if folder.name in ("huggingface", "dist_ckpt") and folder.parent.name == "model":
        folder = folder.parent
    if folder.name == "model" and not (folder / "config.json").exists():
        folder = folder.parent
    has_parts = any((folder / part).is_dir() for part in ("model/huggingface", "model/dist_ckpt", "dist_ckpt"))
    return folder if has_parts and not _has_weights(folder) else None


def _megatron_model(actor: Path, trust_remote_code: bool) -> ModelSource:
    """The model that a Megatron checkpoint exported, under `model` or, in earlier verls, in the actor's folder."""
    exported = (actor / "model" if (actor / "model").is_dir() else actor) / "huggingface"
    if (exported / "adapter" / "adapter_config.json").is_file():
        return _with_adapter(exported / "adapter")
    manifest = actor / "ckpt_contents.json"
    contents = read_json(manifest) if manifest.is_file() else None
    if isinstance(contents, dict) and isinstance(contents.get("backend"), dict) and contents["backend"].get("peft"):
        raise RetainError(
            f"{actor} is a Megatron checkpoint of a LoRA run, and has no exported adapter in {exported / 'adapter'}. "
            "Export the adapter in Hugging Face's format, and pass that."
        )
    if not _has_weights(exported):
        advice = _MERGE_ADVICE.format(shlex.join(_merger("megatron", actor, trust_remote_code)))
        raise RetainError(f"{actor} is a Megatron checkpoint with only sharded weights. {advice}")
    return ModelSource(str(exported), str(exported))


def _hub_model(name: str) -> ModelSource:
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    try:
        is_adapter = find_adapter_config_file(name) is not None
    except (OSError, ValueError) as error:
        raise RetainError(f"{name} is neither a folder nor a model on the hub: {str(error).splitlines()[0]}") from None
    return _with_adapter(Path(snapshot_download(name))) if is_adapter else ModelSource(name, name)


def _with_adapter(folder: Path, base: ModelSource | None = None) -> ModelSource:
    """The adapter in `folder`, on `base` or else on the model beside it or the one that it names."""
    path = folder / "adapter_config.json"
    config = read_json(path)
    if not isinstance(config, dict) or not config.get("lora_alpha"):
        raise RetainError(f"{path} has lora_alpha 0 or none, so the adapter would do nothing. Set training's value.")
    if not any(folder.glob("adapter_model.*")):
        raise RetainError(f"{folder} has no adapter_model.safetensors.")
    if base is None:
        if (folder.parent / "config.json").is_file() and _has_weights(folder.parent):
            base = ModelSource(str(folder.parent), str(folder.parent))
        elif config.get("base_model_name_or_path"):
            base = locate_model(config["base_model_name_or_path"])
        else:
            raise RetainError(f"{path} does not name its base model. Set base_model_name_or_path in it.")
    tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else base.tokenizer
    return replace(base, tokenizer=tokenizer, adapter=str(folder), adapter_rank=config.get("r", 0))


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _merger(backend: str, shards: Path, trust_remote_code: bool) -> list[str]:
    """Python's arguments for verl's merger. The folder to write must follow."""
    options = ["--backend", backend, *(["--trust-remote-code"] if trust_remote_code else [])]
    return ["-m", "verl.model_merger", "merge", *options, "--local_dir", str(shards), "--target_dir"]
