#!/usr/bin/env bash
# Train on one dataset and then on another, while anchors hold on to what the first stage solved.
#
#   FIRST_FILE=math.parquet SECOND_FILE=code.parquet VAL_FILE=test.parquet scripts/two_stage_example.sh
#
# Stage 1 is stock GRPO. Stage 2 starts from its last weights, with a new optimiser and algorithm.protect_files. Run
# again, each stage resumes. The other variables are those of train_example.sh. Further arguments go to verl, in both
# stages. DRY_RUN=1 prints the whole commands.
set -euo pipefail
if [[ " $* " =~ \ (-h|--help)\  ]]; then sed -nE '/^set /q; s/^#( |$)//p' "$0"; exit; fi

: "${FIRST_FILE:=data/first.parquet}" "${SECOND_FILE:=data/second.parquet}" "${RUN_DIR:=runs/two_stage}"
: "${FIRST_STEPS:=200}" "${SECOND_STEPS:=200}"
[[ $RUN_DIR == /* ]] || RUN_DIR=$PWD/$RUN_DIR
[[ $FIRST_FILE == /* || $FIRST_FILE == *://* ]] || FIRST_FILE=$PWD/$FIRST_FILE
train=$(dirname "$0")/train_example.sh
first=$RUN_DIR/stage_1 second=$RUN_DIR/stage_2
checkpoint=$first/global_step_$FIRST_STEPS
# The steps end each stage, so the epochs must not. hf_model is the form of the weights that stage 2 can start from.
export METHOD=grpo EPOCHS=1000000
both=("actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]")

if [[ $(cat "$first/latest_checkpointed_iteration.txt" 2>/dev/null) != "$FIRST_STEPS" ]]; then
  TRAIN_FILE=$FIRST_FILE RUN_DIR=$first "$train" "${both[@]}" \
    "trainer.total_training_steps=$FIRST_STEPS" trainer.experiment_name=stage_1 "$@"
fi

MODEL=$checkpoint/actor/huggingface TRAIN_FILE=$SECOND_FILE RUN_DIR=$second "$train" "${both[@]}" \
  "algorithm.protect_files=\"$FIRST_FILE\"" \
  "trainer.total_training_steps=$SECOND_STEPS" trainer.experiment_name=stage_2 "$@"
