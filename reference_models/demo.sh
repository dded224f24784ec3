#!/bin/sh
# Trains a tiny FloWaveNet on 2 ranks, then checks such training against one process: against
# stock LibTorch within rounding, and with shares bit for bit.
# Without the prior, so short a run would give only noise.
# Usage: demo.sh BIN_DIR [OUT_DIR]
set -eu

bin=${1:?usage: demo.sh BIN_DIR [OUT_DIR]}
out=${2:-$(dirname "$bin")/demo}

# Without hardware for it, bf16 is slower than fp32.
if nvidia-smi -L 2>/dev/null | grep -q '^GPU' || grep -qE 'avx512_bf16|amx_bf16' /proc/cpuinfo; then
  level=O2
else
  level=O0
  echo "This CPU has no bf16 instructions, so the demo runs in fp32."
fi

show_and_run() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show_and_run "$bin/lockstep-run" -n 2 -- "$bin/lockstep-vocoder" train --out "$out" --overwrite \
  --share-gpus --prior spectrum --opt-level $level --steps 600 --validate-every 100 \
  --sample-every 200
show_and_run "$bin/lockstep-vocoder" compare --ranks 2 --opt-level $level --out "$out"
show_and_run "$bin/lockstep-vocoder" compare --ranks 2 --opt-level $level --shares 4

cat <<END

Open    $out/report.html
and     $out/comparison.html
Listen  $out/samples/step-00000600.wav
beside  $out/samples/recording.wav
END
