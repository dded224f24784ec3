#!/usr/bin/env bash
# Uses Lockstep as tests/consumer would, in the way named. CTest sets the upper-case variables.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$SOURCE/tests/consumer" consumer
unset CMAKE_PREFIX_PATH
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work
fi

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

install_and_move() {
  cmake --install "$BUILD" --prefix "$work/first" >/dev/null
  mv first prefix
}

configure() { cmake -S consumer -B out -G Ninja "$@"; }

build_and_train() {
  cmake --build out --parallel "$(nproc)"
  # NCCL refuses two ranks on one GPU.
  LOCKSTEP_DEVICE=cpu timeout 300 "$(cat out/launcher)" -n 2 -- out/train |
    grep -x "trained on 2 ranks"
}

use_prefix() {
  # Nothing may lead back to the checkout, except to a LibTorch that the user keeps in it.
  { cat prefix/lib*/cmake/Lockstep/*; readelf -d prefix/bin/lockstep-[rv]* prefix/lib*/*.so; } >paths
  if sed "s|$TORCH||g" paths | grep -F -e "$SOURCE/" -e "$BUILD/"; then
    fail "the installation names the checkout"
  fi
  [[ -x prefix/bin/lockstep-convert ]] || fail "lockstep-convert is missing"
  configure "-DCMAKE_PREFIX_PATH=$work/prefix"
  build_and_train
  [[ -e $BUILD/bin/lockstep-vocoder ]] || return 0
  prefix/bin/lockstep-vocoder export --checkpoint "$SOURCE/tests/reference_models/version-1" --out voice
  out/speak voice | grep -x "spoke 22272 samples"
}

# refuses MINOR MESSAGE ARGUMENTS...: configuring with LibTorch 2.MINOR fails with that message.
refuses() {
  mkdir -p other/lib other/include/torch/headeronly
  touch other/lib/libtorch_cpu.so
  printf '#define TORCH_VERSION_%s\n' 'MAJOR 2' "MINOR $1" 'PATCH 0' \
    >other/include/torch/headeronly/version.h
  rm -rf out
  if cmake -B out "-DCMAKE_PREFIX_PATH=$work/prefix;$work/other" "${@:3}" >log 2>&1; then
    fail "LibTorch 2.$1 was accepted"
  fi
  tr -s ' \n' ' ' <log | grep -q "$2" || fail "$(cat log)"
}

build_example() {
  install_and_move
  cp -r "$SOURCE/examples/$1" .
  cmake -S "$1" -B out -G Ninja "-DCMAKE_PREFIX_PATH=$work/prefix"
  cmake --build out --parallel "$(nproc)"
  export LOCKSTEP_DEVICE=cpu PATH=$work/prefix/bin:$PATH
}

# trains NAME COMMAND...: in two launches, it ends with the loss and the files of the C++ host.
trains() {
  for steps in 13 25; do
    timeout 300 lockstep-run -n 2 -- "${@:2}" "$1" $steps | cut -d ' ' -f 1,2 >"$1.out"
  done
  grep -x '[0-9.]* [0-9.]*' "$1.out"
  cmp cpp.out "$1.out"
  for file in model.safetensors state.safetensors; do cmp {cpp,"$1"}/step-00000025/$file; done
}

case $1 in
  hosts)
    command -v gfortran >/dev/null || exit 77
    build_example hosts
    if nm -D --defined-only prefix/lib*/*.so | grep ' [A-Za-z] ' | grep -v ' T lockstep_'; then
      fail "the C libraries export symbols that are not theirs"
    fi
    for host in cpp c fortran; do trains $host out/host_$host; done
    [[ -z $PYTHON ]] || trains python "$PYTHON" hosts/host.py "$work"/prefix/lib*/liblockstep.so
    ;;
  lora)
    [[ -n $PYTHON ]] && "$PYTHON" -m pip show -q peft || exit 77
    build_example lora
    "$PYTHON" lora/lora.py out/lora "$SOURCE/README.md" --model "${LOCKSTEP_TEST_MODEL:-tiny}"
    ;;
  install)
    install_and_move
    use_prefix
    ;;
  archive)
    cpack --config "$BUILD/CPackConfig.cmake" -B "$work"
    mkdir prefix
    tar -xzf lockstep-*.tar.gz -C prefix --strip-components=1
    use_prefix
    ;;
  fetch)
    commit=$(git -C "$SOURCE" rev-parse HEAD) || exit 77
    configure "-DLOCKSTEP_URL=file://$SOURCE" "-DLOCKSTEP_COMMIT=$commit" \
      "-DCMAKE_PREFIX_PATH=$TORCH" "-DLOCKSTEP_CUDA=$CUDA"
    # This compiles the whole library again.
    if [[ -n ${LOCKSTEP_SLOW_TESTS:-} ]]; then build_and_train; fi
    ;;
  mismatch)
    install_and_move
    refuses 99 "built with LibTorch 2.*other has 2.99.0" -S consumer
    refuses 2 "version 2.2.0, and Lockstep needs" -S "$SOURCE"
    ;;
  headers)
    install_and_move
    configure "-DCMAKE_PREFIX_PATH=$work/prefix" >/dev/null
    find prefix/include -name '*.h' | sort >list
    xargs -P "$(nproc)" -I HEADER "$CXX" -std=c++20 -fsyntax-only -Wall -Wextra -Werror \
      @out/includes -I prefix/include -MD -MF HEADER.d -include HEADER -x c++ /dev/null <list
    if grep -rE '/c10d/|/(c10|ATen)/cuda/|cuda_runtime|nccl' --include='*.d' prefix/include; then
      fail "a public header includes c10d or CUDA"
    fi
    ;;
  *) fail "unknown way: $1" ;;
esac
