#!/usr/bin/env bash
# Evaluate each checkpoint of a run into RUN_DIR/evaluations, then compare them.
#
#   RUN_DIR=runs/retain DATASETS=math500,aime2024 BASE_MODEL=Qwen/Qwen2.5-Math-1.5B scripts/eval_example.sh
#
# BASE_MODEL, if set, is evaluated as step 0. Run it again to add the checkpoints that have appeared since. Further
# arguments go to `retain-grpo eval`. MAX_TOKENS defaults to the run's own response length. DRY_RUN=1 prints the command.
set -euo pipefail
if [[ " $* " =~ \ (-h|--help)\  ]]; then sed -nE '/^set /q; s/^#( |$)//p' "$0"; exit; fi

: "${RUN_DIR:=runs/ema_grpo}" "${DATASETS:=math500}" "${DATA_DIR:=data}" "${BASE_MODEL:=}"
: "${N:=16}" "${TEMPERATURE:=1.0}" "${MAX_TOKENS:=}" "${TP:=1}" "${GPU_MEM:=0.85}"

command=(
  retain-grpo eval --model_dir "$RUN_DIR" --output "$RUN_DIR/evaluations" --seed 0
  --datasets "$DATASETS" --data_dir "$DATA_DIR" --n "$N" --temperature "$TEMPERATURE"
  --tp "$TP" --gpu_mem "$GPU_MEM"
)
if [[ -n $MAX_TOKENS ]]; then command+=(--max_tokens "$MAX_TOKENS"); fi
if [[ -n $BASE_MODEL ]]; then command+=(--base_model "$BASE_MODEL"); fi
if [[ ${DRY_RUN:-0} != 0 ]]; then
  printf '%q ' "${command[@]}" "$@"
  echo
else
  exec "${command[@]}" "$@"
fi
