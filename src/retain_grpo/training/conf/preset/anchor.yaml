# @package _global_
preset_estimator: grpo  # unless the command or its config file names one
algorithm:
  prompt_memory: true
  pre_init_memory_bank: false
  skip_zero_advantage: auto
  rescue: true
  anchor_weight: 6.4
  anchor_floor: 0.3
  anchor_fall_gamma: 16.0
  anchor_row_share: 0.5
