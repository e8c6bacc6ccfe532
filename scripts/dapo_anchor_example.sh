#!/usr/bin/env bash
# DAPO with anchors: a higher upper clip, a token-level loss, dynamic sampling and the overlong penalty. Needs verl 0.9.
#
#   MODEL=Qwen/Qwen2.5-Math-7B TRAIN_FILE=dapo-math-17k.parquet VAL_FILE=aime-2024.parquet scripts/dapo_anchor_example.sh
#
# The reward function must return `acc`, as verl's scorer for the source math_dapo does.
# The other variables are those of train_example.sh. Further arguments go to verl. DRY_RUN=1 prints the whole command.
set -euo pipefail
if [[ " $* " =~ \ (-h|--help)\  ]]; then sed -nE '/^set /q; s/^#( |$)//p' "$0"; exit; fi

export METHOD=grpo RUN_DIR=${RUN_DIR:-runs/dapo_anchor} N=${N:-16} MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-3072}
: "${OVERLONG_BUFFER:=$((MAX_RESPONSE_LENGTH / 4))}"

dapo=(
  actor_rollout_ref.actor.clip_ratio_low=0.2
  actor_rollout_ref.actor.clip_ratio_high=0.28
  actor_rollout_ref.actor.clip_ratio_c=10.0
  actor_rollout_ref.actor.loss_agg_mode=token-mean
  algorithm.filter_groups.enable=true
  algorithm.filter_groups.metric=acc
  reward.reward_manager.name=dapo
  "+reward.reward_kwargs.max_resp_len=$MAX_RESPONSE_LENGTH"
  "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:$OVERLONG_BUFFER,penalty_factor:1.0,log:false}"
)
exec "$(dirname "$0")/train_example.sh" +preset=anchor "${dapo[@]}" trainer.experiment_name=dapo_anchor "$@"
