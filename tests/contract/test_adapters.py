"""Where a run meets verl's own functions, driven with no Ray: a trainer here has only what one method needs."""

from types import SimpleNamespace

from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

from retain_grpo.training.adapters.v1 import V1Adapter


def adapted(adapter, trainer, **attributes):
    """An instance whose constructors have not run."""
    made = object.__new__(type("Adapted", (adapter, trainer), {}))
    vars(made).update(attributes)
    return made


def test_a_sources_metric_is_averaged_over_a_steps_updates_whatever_its_name(configure):
    ours = [f"retain/protected/{source}/slip" for source in ("gsm8k", "numina_aops", "summaries", "BigMax", "total")]
    values = iter([0.25, 0.75])

    def one_update(metrics, *_):
        value = next(values)
        metrics.update(dict.fromkeys([*ours, "response_length/max"], value))
        return SimpleNamespace(keys=[f"row_{value}"], tags=[{}], partition_id="train")

    trainer = adapted(
        V1Adapter, PPOTrainerSync, config=configure(), parameter_sync_step=2, prepare_step=dict, _step_once=one_update
    )
    logged = {}
    trainer.step(logged, {})
    assert logged == dict.fromkeys(ours, 0.5) | {"response_length/max": 0.75}
