#!/usr/bin/env bash
# Watch a plain GRPO run. It trains exactly as it would without us, and leaves a record of what it forgets.
#
#   MODEL=Qwen/Qwen2.5-Math-1.5B TRAIN_FILE=train.parquet VAL_FILE=test.parquet scripts/watch_example.sh
#   retain-grpo report runs/watch
#
# The other variables are those of train_example.sh. Further arguments go to verl. DRY_RUN=1 prints the whole command.
set -euo pipefail
if [[ " $* " =~ \ (-h|--help)\  ]]; then sed -nE '/^set /q; s/^#( |$)//p' "$0"; exit; fi

export METHOD=watch
exec "$(dirname "$0")/train_example.sh" "$@"
