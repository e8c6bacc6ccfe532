import copy
import io
from functools import cache
from pathlib import Path

import pytest
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from support.launches import Launch, N
from support.scripted import write_rows


@pytest.fixture(scope="session", autouse=True)
def each_yaml_text_is_parsed_once():
    """Hydra parses two dozen files of verl's for each config, which is half the work of most tests here."""
    load = OmegaConf.load
    parsed = cache(lambda text: load(io.StringIO(text)))

    def load_a_copy(file):
        return copy.deepcopy(parsed(file.read())) if isinstance(file, io.TextIOBase) else load(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OmegaConf, "load", load_a_copy)
        yield


@pytest.fixture
def configure():
    """verl's installed trainer config, composed by Hydra with overrides."""

    def composed(*overrides, **options):
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
            return compose("ppo_trainer", list(overrides), **options)

    return composed


@pytest.fixture
def launch(configure, tiny, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def make(*files, overrides="", batch=2, resume=None, custom_reward=True, tokenizer=tiny.tokenizer, name="run"):
        paths = [str(write_rows(tmp_path / f"{number}.parquet", rows)) for number, rows in enumerate(files)]
        settings = [
            "algorithm.adv_estimator=ema_grpo",
            f"actor_rollout_ref.model.path={tiny_model}",
            f"actor_rollout_ref.rollout.n={N}",
            f"data.train_files=[{','.join(paths)}]",
            f"data.train_batch_size={batch}",
            "data.dataloader_num_workers=0",
            "data.filter_overlong_prompts_workers=null",
            f"trainer.default_local_dir={tmp_path}/{name}",
            *["reward.custom_reward_function.path=pkg://support.scripted"] * custom_reward,
        ]
        if resume:
            settings += [
                "trainer.resume_mode=resume_path",
                f"trainer.resume_from_path={tmp_path}/run/global_step_{resume}",
            ]
        return Launch(configure(*settings, *overrides.split()), tokenizer)

    return make
