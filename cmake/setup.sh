#!/bin/sh
# Installs what a goal of the Makefile lacks, and configures $BUILD. Does nothing twice.
# Usage: setup.sh build|test|bench|lint    prepare for that goal
#        setup.sh clusters                 install what the tests of mpirun and of two hosts need
#        setup.sh oldest                   fetch the oldest LibTorch supported, and configure for it
#        setup.sh python                   print the path of the environment's Python
set -eu

torch_version=2.11.0
oldest_version=2.3.1
cuda_version=13.0.2
venv="${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/torch-$torch_version"
python="$venv/bin/python"
build="${BUILD:-build}"

say() { echo "lockstep: $*"; }
fail() {
  echo "lockstep: $*" >&2
  exit 1
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Elsewhere than on Debian and its kin, CMake names what is missing.
has_apt() { command -v apt-get >/dev/null && command -v dpkg-query >/dev/null; }
is_installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

need_packages() {
  has_apt || return 0
  missing=
  for package in "$@"; do
    is_installed "$package" || missing="$missing $package"
  done
  [ -n "$missing" ] || return 0
  remedy="Ask an administrator to run: apt-get install$missing"
  if [ "$(id -u)" != 0 ] && ! command -v sudo >/dev/null; then
    fail "system packages are missing, and there is no sudo here. $remedy"
  fi
  say "installing system packages:$missing"
  as_root apt-get update -qq || say "apt-get update failed; trying with the lists at hand"
  # shellcheck disable=SC2086
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends \
    $missing || fail "the system packages could not be installed. $remedy"
}

# Installs the first of these packages that this release of the system has.
need_one_of() {
  has_apt || return 0
  is_installed "$1" && return 0
  for candidate in "$@"; do
    if apt-cache show "$candidate" >/dev/null 2>&1; then break; fi
  done
  need_packages "$candidate"
}

# need_wheels WHAT REQUIREMENTS... A stamp is written only on success, so a broken download resumes.
need_wheels() {
  what=$1
  shift
  stamp="$venv/.installed-$(echo "$*" | cksum | cut -d ' ' -f 1)"
  [ -f "$stamp" ] && [ -x "$python" ] && return 0
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv ca-certificates
    python3 -m venv --clear "$venv" || fail "cannot make a Python environment in $venv"
  fi
  say "installing $what under $(dirname "$venv")"
  "$python" -m pip install --disable-pip-version-check --no-cache-dir "$@" ||
    fail "pip could not install $what. Check the network and the free space, and run make again." \
      "A LibTorch of your own can be named with CMAKE_PREFIX_PATH=/path/to/libtorch."
  touch "$stamp"
}

site_packages() { "$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# The first LibTorch that CMAKE_PREFIX_PATH names, in its own form or as Python's torch prints it.
own_libtorch() {
  echo "${CMAKE_PREFIX_PATH:-}" | tr ':;' '[\n*]' | while read -r prefix; do
    prefix=${prefix%/share/cmake*}
    if [ -n "$prefix" ] && [ -f "$prefix/lib/libtorch_cpu.so" ]; then
      cd "$prefix" && pwd
      break
    fi
  done
}

find_libtorch() {
  torch=$(own_libtorch)
  peer_python=
  [ -z "$torch" ] || return 0
  if [ -n "${CMAKE_PREFIX_PATH:-}" ]; then
    say "CMAKE_PREFIX_PATH has no lib/libtorch_cpu.so; using LibTorch $torch_version"
  fi
  need_wheels "LibTorch $torch_version (a download of 3 GB)" "torch==$torch_version"
  torch="$(site_packages)/torch"
  peer_python=$python
  wanted_nvcc="release ${cuda_version%%.*}\."
}

find_nvcc() {
  nvcc=
  [ -f "$torch/lib/libtorch_cuda.so" ] || return 0
  case "${CMAKE_ARGS:-}" in *LOCKSTEP_CUDA=OFF* | *CMAKE_CUDA_COMPILER=*) return 0 ;; esac
  for nvcc in "${CUDACXX:-nvcc}" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    if "$nvcc" --version 2>/dev/null | grep -q "${wanted_nvcc:-release}"; then
      nvcc=$(command -v "$nvcc")
      return 0
    fi
  done
  need_wheels "NVIDIA's CUDA $cuda_version compiler" \
    "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart,cublas,cusolver,cusparse]==$cuda_version"
  toolkit="$(site_packages)/nvidia/cu13"
  # The wheels lack the links by which nvcc and CMake find the runtime.
  [ -e "$toolkit/lib64" ] || ln -s lib "$toolkit/lib64"
  [ -e "$toolkit/lib/libcudart.so" ] || ln -s libcudart.so.13 "$toolkit/lib/libcudart.so"
  nvcc="$toolkit/bin/nvcc"
}

configure() {
  stamp="$build/.configured"
  tools="$torch $nvcc"
  if [ -f "$stamp" ] && [ -f "$build/build.ninja" ]; then
    [ "$(cat "$stamp")" = "$(printf '%s\n%s' "$tools" "${CMAKE_ARGS:-}")" ] && return 0
    # The cache remembers where the other LibTorch and compiler were.
    [ "$(head -n 1 "$stamp")" = "$tools" ] || rm -f "$build/CMakeCache.txt"
  elif [ -f "$build/CMakeCache.txt" ] && [ ! -f "$build/build.ninja" ]; then
    rm -f "$build/CMakeCache.txt"
  fi
  # shellcheck disable=SC2086
  cmake -S . -B "$build" -G Ninja --no-warn-unused-cli "-DCMAKE_PREFIX_PATH=$torch" \
    "-DLOCKSTEP_PYTHON=$peer_python" ${nvcc:+"-DCMAKE_CUDA_COMPILER=$nvcc"} ${CMAKE_ARGS:-}
  printf '%s\n%s\n' "$tools" "${CMAKE_ARGS:-}" >"$stamp"
}

# The wheel alone is enough to compile against. It has the C++ library's old ABI.
configure_oldest() {
  oldest="$(dirname "$venv")/oldest-$oldest_version"
  need_wheels "LibTorch $oldest_version" --no-deps --no-compile --upgrade --only-binary :all: \
    --python-version 3.11 --target "$oldest" "torch==$oldest_version"
  torch="$oldest/torch" nvcc='' peer_python=''
  CMAKE_ARGS="${CMAKE_ARGS:-} -DCMAKE_BUILD_TYPE=None -DLOCKSTEP_CUDA=OFF -DLOCKSTEP_BUILD_TESTS=OFF"
  configure
}

case "${1:-}" in
  python) exec echo "$python" ;;
  clusters)
    need_packages openmpi-bin libopenmpi-dev iproute2 util-linux
    exit
    ;;
  build | test | bench | lint | oldest) ;;
  *) fail "usage: setup.sh build|test|bench|lint|oldest|clusters|python" ;;
esac

need_packages g++ cmake ninja-build ccache mold pkg-config git libgtest-dev libgmock-dev \
  libbenchmark-dev libcli11-dev nlohmann-json3-dev libsndfile1-dev libmpg123-dev libsoxr-dev \
  libxxhash-dev libssl-dev libzstd-dev
if [ "$1" = oldest ]; then
  configure_oldest
  exit
fi
find_libtorch
find_nvcc
if [ "$1" != build ] && [ -n "$peer_python" ]; then
  need_wheels "the Python peers of the tests" numpy packaging safetensors tensorboard
fi
if [ "$1" = test ]; then
  need_packages gfortran
  [ -z "$peer_python" ] || need_wheels "what the example of adapters needs" \
    "torch==$torch_version" transformers==5.27.1 peft==0.22.0
fi
if [ "$1" = bench ] && [ -n "$peer_python" ]; then
  # DeepSpeed compiles its operator against Python's headers. Naming torch keeps pip from moving it.
  (
    need_packages python3-dev
    export DS_ACCELERATOR=cpu
    need_wheels "the peers of the benchmarks" "torch==$torch_version" deepspeed==0.20.4 \
      bitsandbytes==0.51.0
  ) || say "going on without DeepSpeed and bitsandbytes"
fi
if [ "$1" = lint ]; then
  # Versions of clang-format disagree. From version 22, clang-tidy skips LibTorch's headers.
  need_one_of clang-format-14 clang-format
  need_one_of clang-tidy-22 clang-tidy-19 clang-tidy
  need_wheels "the Python linters" ruff==0.17.8 mypy==2.5.0
fi
configure
