# @package _global_
preset_estimator: ema_grpo  # unless the command or its config file names one
algorithm:
  prompt_memory: true
  pre_init_memory_bank: true
  review_max_interval: 32
  rescue: true
  rescue_weight: 3.0
  rehearsal_weight: 3.0
