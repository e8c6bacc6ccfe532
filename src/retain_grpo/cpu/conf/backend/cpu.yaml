# @package _global_
# One of each helper process: verl's defaults start dozens, each with its own copy of torch.
trainer:
  device: cpu
  nnodes: 1
  n_gpus_per_node: 1  # gloo ranks
  logger: [console]
data:
  dataloader_num_workers: 0
reward:
  num_workers: 1
transfer_queue:
  backend:
    SimpleStorage:
      num_data_storage_units: 1
ray_kwargs:
  ray_init:
    address: local
    include_dashboard: false
    num_cpus: 16  # counters, not cores: verl hangs when it cannot reserve enough of them
    num_gpus: 4
    object_store_memory: 300000000
actor_rollout_ref:
  model:
    use_remove_padding: false
    enable_gradient_checkpointing: false
    override_config:
      attn_implementation: sdpa
  actor:
    strategy: fsdp2
    use_torch_compile: false
    ppo_micro_batch_size_per_gpu: 8
    fsdp_config: &fsdp
      strategy: fsdp2
      use_torch_compile: false
      reshard_after_forward: false
      model_dtype: fp32
      mixed_precision: {param_dtype: float32, reduce_dtype: fp32, buffer_dtype: fp32}
  ref:
    strategy: fsdp2
    use_torch_compile: false
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    fsdp_config: *fsdp
  rollout:
    name: cpu  # or vllm, with a CPU build of it
    dtype: ${actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype}  # weights are rounded to this
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
    checkpoint_engine:
      custom_backend_module: retain_grpo.cpu.transfer
    enforce_eager: true
    engine_kwargs:
      cpu:
        agent_loop: seeded_single_turn_agent
        manager: retain_grpo.cpu.agent_manager.SeededManager
      vllm:
        enable_sleep_mode: false  # a CPU build has none. Told to sleep, it still stops serving
        kv_cache_memory_bytes: 1073741824  # in place of half of the machine's memory
    agent:  # ours with our server, and verl's own with any other
      num_workers: 1
      default_agent_loop: ${oc.select:..engine_kwargs.${..name}.agent_loop,single_turn_agent}
      agent_loop_manager_class: ${oc.select:..engine_kwargs.${..name}.manager,null}
critic:
  strategy: fsdp2
  ppo_micro_batch_size_per_gpu: ${actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu}
  model:
    path: ${actor_rollout_ref.model.path}
    use_remove_padding: false
    enable_gradient_checkpointing: false
    override_config:
      attn_implementation: sdpa
  fsdp: *fsdp
