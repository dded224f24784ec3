#!/bin/sh
# Trains each vocoder on 2 ranks in fp16 with sharded state, once straight through and once with a
# resume, which must give the same bytes. Then synthesises from it.
# Usage: vocoder.sh BIN_DIR OUT_DIR DEVICE
set -eu

bin=$1
out=$2
device=$3

train() {
  "$bin/lockstep-run" -n 2 -- "$bin/lockstep-vocoder" train --device "$device" --model "$model" \
    --opt-level O2 --dtype fp16 --shard-optimizer --batch-size 2 --held-out 1 \
    --validation-frames 16 "$@"
}

for model in flowavenet waveglow; do
  whole=$out/$model-whole
  parts=$out/$model-parts
  train --out "$whole" --overwrite --steps 12 &
  train --out "$parts" --overwrite --steps 8
  train --out "$parts" --resume --steps 12
  wait $!
  grep -q '"skipped":false' "$whole/metrics.jsonl"
  cmp "$whole/metrics.jsonl" "$parts/metrics.jsonl"
  "$bin/lockstep-vocoder" synthesize --device "$device" --checkpoint "$parts" \
    --input "$parts/samples/recording.wav" --out "$out/$model.wav"
done
