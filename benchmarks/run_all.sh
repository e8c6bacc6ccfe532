#!/usr/bin/env bash
# Measures everything under benchmarks/results/, then regenerates the tables. `make results` runs this.
set -euo pipefail
if [[ " $* " =~ \ (-h|--help)\  ]]; then sed -nE '/^set /q; s/^#( |$)//p' "$0"; exit; fi

record=data/acc_step_500.json
if [[ ! -f $record ]]; then
  echo "Copy $record from github.com/ypwang61/One-Shot-RLVR first." >&2
  exit 2
fi

# With --resume, the retention benchmark keeps the runs that benchmarks/results/ holds, and measures the missing and the stale ones.
[[ ${1:-} == --resume ]] || rm -f benchmarks/results/{search,retention,presets,pairs,kl,variants,luck}_*.json

retention() {
  local task=$1 name=$2
  shift 2
  python -m benchmarks retention --task "$task" --output "benchmarks/results/${name}_$task.json" --resume \
    --policies build/policies --jobs "$(nproc)" "$@"
}
search() {
  local task=$1
  shift
  retention "$task" search --seeds 100 101 "$@"
}

chain_methods=(--methods grpo maxrl entropy dapo rlep ema_grpo ema_soft anchor anchor_maxrl anchor_entropy)
search_chains() {
  local task=$1
  shift
  search "$task" --brief --seeds {100..103} "$@"
}
search_chains chain "${chain_methods[@]}" --lr 1e-3 2e-3 4e-3
search_chains guessable_chain --methods grpo maxrl entropy dapo rlep ema_grpo ema_soft --lr 1e-3 2e-3 4e-3
search_chains guessable_chain --methods anchor anchor_maxrl anchor_entropy --lr 5e-4 1e-3 2e-3
# Grids whose best rate lay on their edge.
search_chains chain --methods rlep --lr 5e-4
search_chains chain --methods dapo --lr 8e-3
search_chains guessable_chain --methods maxrl rlep ema_grpo ema_soft --lr 5e-4
search_chains guessable_chain --methods anchor_entropy --lr 4e-3

# retain_grpo and its peers. With these prompts, a task's rollouts make 1 to 2 epochs.
declare -A many_prompts=([chain]=4096 [guessable_chain]=4096 [path]=8192)
few_epochs() {
  local task=$1 name=$2
  shift 2
  retention "$task" "$name" --prompts "${many_prompts[$task]}" --output "benchmarks/results/${name}_${task}_${many_prompts[$task]}.json" "$@"
}
every_peer() {
  few_epochs "$@" --methods grpo maxrl spo dbb retain_grpo retain_no_history
  few_epochs "$@" --methods maxrl --n 2  # which is GRPO's advantage too, but for a factor that Adam cancels
  few_epochs "$@" --methods grpo maxrl --n 4
  few_epochs "$@" --methods retain_grpo --n 8
}
grid=(--brief --lr 1e-3 2e-3 4e-3)
for task in chain guessable_chain; do
  every_peer "$task" search "${grid[@]}" --seeds {100..102}
  few_epochs "$task" search "${grid[@]}" --seeds {100..102} --methods entropy_skip
  few_epochs "$task" search "${grid[@]}" --seeds {100..102} --methods grpo --n 2
  search "$task" "${grid[@]}" --seeds {100..105} --methods retain_grpo
done
# Runs of path differ far less, so two seeds do.
every_peer path search "${grid[@]}" --seeds 100 101
few_epochs path search "${grid[@]}" --seeds 100 101 --methods entropy_skip entropy_light
few_epochs path search "${grid[@]}" --seeds 100 101 --methods grpo --n 2
search path "${grid[@]}" --methods grpo retain_grpo
# Grids whose best rate lay on their edge.
few_epochs chain search --brief --seeds {100..102} --methods spo --lr 8e-3
for n in 2 4; do few_epochs chain search --brief --seeds {100..102} --methods maxrl --n "$n" --lr 8e-3; done
few_epochs chain search --brief --seeds {100..102} --methods retain_no_history --lr 5e-4
search guessable_chain --brief --seeds {100..105} --methods retain_grpo --lr 5e-4
search path --brief --methods grpo --lr 5e-4

python -m benchmarks.publish_results --rates-only

for task in chain guessable_chain path; do
  if [[ $task == path ]]; then entropy=entropy_light half=4; else entropy=entropy_skip half=5; fi
  retention "$task" pairs_replay --brief --seeds {100..105} --lr 2e-3 --methods retain_grpo retain_rescue retain_anchors
  few_epochs "$task" pairs_thinning --seeds {100..105} --methods grpo retain_grpo retain_grpo:thin_below={2,4}
  every_peer "$task" pairs --seeds {24..39}
  few_epochs "$task" pairs --seeds {24..39} --methods "$entropy"
  retention "$task" pairs --seeds {24..39} --methods grpo retain_grpo
  retention "$task" pairs --seeds {24..39} --methods retain_grpo --n 8
  retention "$task" pairs_kl --brief --seeds {24..39} --lr 2e-3 --epochs "$half" --prompts $((many_prompts[$task] / 2)) \
    --methods grpo:kl_loss_coef=0.01,idle_row_share=0.25 retain_grpo:kl_loss_coef=0.01
done
python -m benchmarks training --task path --methods grpo retain_grpo --seeds {24..27} --output benchmarks/results/training_path.json
python -m benchmarks gradients --output benchmarks/results/gradients.json
python -m benchmarks record "$record" --output benchmarks/results/record.json

for task in chain guessable_chain; do
  retention "$task" retention --seeds {8..23} "${chain_methods[@]}"
  retention "$task" kl --seeds {8..23} --epochs 3 --lr 2e-3 \
    --methods grpo:kl_loss_coef=0.01 grpo:kl_loss_coef=0.01,idle_row_share=0.25 anchor:kl_loss_coef=0.01
  retention "$task" variants --seeds {8..23} --methods entropy:idle_row_share=0.25
  retention "$task" variants --seeds {8..15} --methods anchor:review_max_interval=8
done
retention guessable_chain luck --brief --seeds {100..115} --lr 1e-3 2e-3 --methods anchor anchor:keep_max_luck=null
python -m benchmarks training --task chain --methods grpo anchor --seeds {0..3} --output benchmarks/results/training_chain.json
retention running_sums retention --seeds 0 1 2 --lr 3e-5 --methods grpo anchor
for task in addition long_addition many_answers two_phase; do
  retention "$task" presets --seeds {10..17} --methods grpo anchor
  [[ $task == long_addition ]] || retention "$task" presets --seeds {10..17} --methods anchor_heavy
done

python -m benchmarks stages --pairs chain --seeds {8..15} {24..31} --jobs "$(nproc)" \
  --output benchmarks/results/stages_chain.json \
  --methods grpo mixing mixing:share=0.0625 kl rehearsal anchors:row_share=0.015625 anchors anchors:row_share=0.25 \
  anchors:floor=0.3 transcripts
python -m benchmarks.measure_transcripts --output benchmarks/results/transcripts.json
python -m benchmarks baseline --output benchmarks/results/baseline.json
python -m benchmarks speed --only skipping skipping_kl --output benchmarks/results/speed_skipping.json
python -m benchmarks speed --only storage --output benchmarks/results/speed_storage.json
python -m benchmarks report --policies build/policies --output benchmarks/results/report.json
python -m benchmarks.publish_results
