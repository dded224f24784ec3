#!/bin/bash
# Runs Lockstep's GPU checks and benchmarks in under 8 minutes, or the same on the CPU if there is
# no GPU. Each part has its own log, and a failure does not stop the rest.
# Usage: [PYTHON=python3] run.sh [OUT_DIR [PART...]]
# Parts that are named run side by side, after any benchmarks, and may each take 8 minutes.
set -u

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
out=${1:-$here/results}
named=("${@:2}")

# The most wanted come first, since the time may run out. The benchmarks run alone. Processes take
# turns on a GPU, and a waiting NCCL kernel uses all of its turn, so the parts that wait for the
# device most often do not run beside those with several ranks.
programs=(vocoder compare-O0 compare-O2 capture rescue)
alone=(kernels fused amp memcheck racecheck)
ranks=(loops plugin graphs collectives streams precision trainers defaults memory shares)
# torch.compile needs minutes for `paper`, so that benchmark runs only when it is named.
parts=(bench "${programs[@]}" "${alone[@]}" "${ranks[@]}" compiled)

for name in "${named[@]}"; do
  if [[ " ${parts[*]} " != *" $name "* ]]; then
    echo "run.sh: there is no part '$name'; choose from: ${parts[*]}" >&2
    exit 2
  fi
done

if ! facts=$("$python" -W ignore -c '
import pathlib, sys, torch
if not torch.__version__.startswith("2.11."):
    sys.exit("it has torch " + torch.__version__)
root = pathlib.Path(torch.__file__).parent
print(":".join(map(str, [root / "lib", *root.parent.glob("nvidia/*/lib")])))
print(torch.cuda.device_count())
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU")'); then
  echo "run.sh: $python has no torch 2.11; name one that has in PYTHON" >&2
  exit 2
fi
{ read -r libraries && read -r gpus && read -r hardware; } <<<"$facts"
device=cpu engine=baseline
[ "$gpus" = 0 ] || device=cuda engine=gpu

mkdir -p "$out" && out=$(cd "$out" && pwd) || exit 2
tar -xzf "$here/bin.tar.gz" -C "$out" || exit 2
bin=$out/bin
export LD_LIBRARY_PATH=$libraries:$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export LOCKSTEP_TEST_DEVICE=$device PYTHONDONTWRITEBYTECODE=1
export LOCKSTEP_TEST_PROGRAMS=${LOCKSTEP_TEST_PROGRAMS:-10}
# Ranks that outnumber the GPUs claim different hosts, and must still talk over loopback only.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
# The tests' Python peers are source files, which are not packed.
unset LOCKSTEP_PYTHON
echo "Device: $device ($hardware)" | tee "$out/verdicts.txt"

verdict() { printf '%-18s %s\n' "$1" "$2" | tee -a "$out/verdicts.txt"; }

# limited NAME COMMAND...
limited() {
  local name=$1 log=$out/$1.log start=$SECONDS result=passed tests=
  shift
  # In the foreground, so that Ctrl-C reaches it.
  timeout --foreground --kill-after=3 "$limit" "$@" >"$log" 2>&1
  case $? in
    0) ;;
    124) result="FAILED: out of time" ;;
    *) result=FAILED ;;
  esac
  if grep -q '^\[ RUN ' "$log"; then
    tests=", $(grep -c '^\[ *OK \]' "$log") of $(grep -c '^\[ RUN ' "$log") tests passed"
    tests+=", $(grep -c '^\[ *SKIPPED \].* ms)$' "$log") skipped"
  fi
  verdict "$name" "$result ($((SECONDS - start)) s$tests)"
}

sanitize() {
  local sanitizer
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
  if [ $device = cpu ] || [ -z "$sanitizer" ]; then
    verdict "$1" "not run: it needs a GPU and the CUDA toolkit's compute-sanitizer"
    return
  fi
  local check=("$sanitizer" --tool "$1" --error-exitcode 1 --kernel-name kns=lockstep)
  # Without LibTorch's caching allocator each tensor has bounds of its own. A graph needs it.
  local uncached=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${check[@]}")
  limited "$1-passes" "${uncached[@]}" "$bin/kernels_tests" --gtest_filter='*/gpu' &
  limited "$1-fused" "${uncached[@]}" "$bin/reference_models_tests" --gtest_filter='Layers/*/gpu' &
  limited "$1-capture" "${check[@]}" "$bin/lockstep-vocoder" train --device cuda --capture \
    --opt-level O2 --steps 6 --held-out 0 --sample-every 0 --overwrite --out "$out/$1-run" &
  wait
}

bench() {
  # `state` and `operators` measure the same on any device, and the `small` steps would compile.
  local options=(--only tail_paper_fp32 step_captured waveglow tail_paper_o2 step_paper_half
    step_paper_fp32 step_stock_layers tail_narrow_fp32 overheads saves passes rules peaks
    step_sharded_vs_fsdp2 step_sharded_vs_deepspeed tail_compact_vs_bitsandbytes)
  [ "$1" = bench ] || options=(--only step_compiled step_small_half step_small_fp32)
  [ $device = cuda ] || options=(--smoke "${options[@]:0:3}")
  limited "$1" "$python" "$here/benchmarks/run.py" --bin "$bin" --out "$out/$1" --device $device \
    "${options[@]}"
  [ ! -f "$out/$1/summary.md" ] || cat "$out/$1/summary.md"
}

run_part() {
  local graphs='Graph.*' loops='Loop.*:Random*' precision='Precision.*:Sharding.*:Hooks.*:Rules.*'
  local capture='Capture.*' rescue='Rescue.*:Aborts.*'
  case $1 in
    kernels | amp | defaults | memory) limited "$1" "$bin/$1_tests" ;;
    shares) limited shares "$bin/shares_tests" --gtest_filter='-*Eight*' ;;
    memcheck | racecheck) sanitize "$1" ;;
    fused) limited fused "$bin/reference_models_tests" --gtest_filter="Layers/*/$engine" ;;
    graphs | loops | precision | capture | rescue) limited "$1" "$bin/plugin_tests" --gtest_filter="${!1}" ;;
    plugin)
      limited plugin "$bin/plugin_tests" --gtest_filter="-$graphs:$loops:$precision:$capture:$rescue"
      ;;
    collectives) limited collectives "$bin/ddp_tests" ;;
    # The stored checkpoints are source files too.
    trainers) limited trainers "$bin/trainers_tests" --gtest_filter='-Earlier*' ;;
    streams) limited streams "$bin/gpu_tests" ;;
    compare-*)
      limited "$1" "$bin/lockstep-vocoder" compare --ranks 2 --opt-level "${1#*-}" \
        --device $device --out "$out/$1"
      ;;
    vocoder) limited vocoder sh "$here/vocoder.sh" "$bin" "$out/vocoder" $device ;;
  esac
}

# together SECONDS PART... On a CPU they run in turn, with that limit each.
together() {
  local limit=$1 name
  for name in "${@:2}"; do
    [[ $name != bench && $name != compiled ]] || bench "$name"
  done
  for name in "${@:2}"; do
    run_part "$name" &
    [ $device = cuda ] || wait
  done
  wait
}

if [ ${#named[@]} -gt 0 ]; then
  together 460 "${named[@]}"
else
  together 170 bench
  together 110 "${programs[@]}"
  together 70 "${alone[@]}"
  together $((SECONDS < 350 ? 470 - SECONDS : 120)) "${ranks[@]}"
fi

echo "Logs are in $out; it took $SECONDS s"
! grep -q FAILED "$out/verdicts.txt"
