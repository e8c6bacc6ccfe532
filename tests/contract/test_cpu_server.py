"""The CPU rollout server keeps vLLM's protocol."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from retain_grpo.cpu.rollout import CpuRolloutAdapter
from retain_grpo.cpu.server import CpuRolloutServer

PARAMS = {"temperature": 1.0, "top_p": 1.0, "top_k": -1}


@pytest.fixture
def server(tiny, tiny_model):
    config = SimpleNamespace(
        max_num_seqs=8, max_model_len=None, free_cache_engine=True, response_length=6, seed=0, ignore_eos=True
    )
    model = SimpleNamespace(
        local_path=tiny_model, hf_config=None, processor=None, trust_remote_code=False, tokenizer=tiny.tokenizer
    )
    return CpuRolloutServer(config, model, replica_rank=0, standalone=False)


def test_it_needs_weights_and_must_be_awake(server):
    async def scenario():
        with pytest.raises(RuntimeError, match="before it received weights"):
            await server.generate([20], PARAMS)
        await server.finish_weights(0, None)
        assert len((await server.generate([20], PARAMS)).token_ids) == 6
        await server.sleep()
        for call in (server.generate([20], PARAMS), server.load_weights({})):
            with pytest.raises(RuntimeError, match="while asleep"):
                await call
        await server.wake_up()
        with pytest.raises(RuntimeError, match="before it received weights"):
            await server.generate([20], PARAMS)

    asyncio.run(scenario())


def test_samples_depend_on_the_step_and_the_request_but_not_on_arrival_order(server):
    async def sample(step, seeds):
        await server.finish_weights(step, None)
        outputs = await asyncio.gather(*(server.generate([20, 21], PARAMS | {"seed": seed}) for seed in seeds))
        return [tuple(output.token_ids) for output in outputs]

    async def scenario():
        first = await sample(1, range(12))
        assert first == (await sample(1, range(11, -1, -1)))[::-1]
        assert len({*first, *await sample(2, range(12)), *await sample(2, [None] * 12)}) == 36

    asyncio.run(scenario())


def test_a_pause_aborts_waiting_requests_and_parks_new_ones(server):
    async def scenario():
        await server.finish_weights(0, None)
        waiting = asyncio.create_task(server.generate([20], PARAMS))
        await asyncio.sleep(0)
        await server.abort_all_requests()
        parked = asyncio.create_task(server.generate([20], PARAMS))
        assert (await waiting).stop_reason == "aborted"
        await server.finish_weights(1, None)
        await server.resume_generation()
        assert (await parked).extra_fields == {"global_steps": 1}

    asyncio.run(scenario())


@pytest.mark.parametrize(("precision", "received"), [("fp32", 1 + 2**-10), ("bf16", 1.0)])
def test_the_server_gets_the_weights_that_the_actor_computes_with(configure, precision, received):
    key = "actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype"
    adapter = CpuRolloutAdapter.__new__(CpuRolloutAdapter)
    adapter.config = configure("+backend=cpu", f"{key}={precision}").actor_rollout_ref.rollout
    calls = []

    async def record(method, *arguments):
        calls.append(arguments)

    adapter._call = record
    asyncio.run(adapter.update_weights([("weight", torch.tensor([1 + 2**-10]))]))
    assert calls[0][0]["weight"].tolist() == [received]


def test_only_our_own_server_gets_our_agent_loop(configure):
    def agent(*overrides):
        settings = configure(*overrides).actor_rollout_ref.rollout.agent
        return settings.default_agent_loop, settings.get("agent_loop_manager_class")

    assert agent("+backend=cpu", "actor_rollout_ref.rollout.name=vllm") == agent()
    assert agent("+backend=cpu") == ("seeded_single_turn_agent", "retain_grpo.cpu.agent_manager.SeededManager")
