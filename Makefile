# A front for CMake. Each goal installs what it lacks, so any of them works on a fresh machine.
#   CMAKE_PREFIX_PATH=/path/to/libtorch   use that LibTorch
#   CMAKE_ARGS="-DLOCKSTEP_CUDA=OFF"      pass options to CMake
#   PREFIX=~/.local                       install there
#   FOLDERS="amp tests/amp"               lint only these
#   PYTHON=python3 BENCH_ARGS="--help"    the PyTorch to race, and options for benchmarks/run.py
BUILD ?= build
JOBS ?= $(shell nproc)
PYTHON ?= $(shell sh cmake/setup.sh python)
SETUP = BUILD="$(BUILD)" sh cmake/setup.sh
BUILD_TARGETS = cmake --build "$(BUILD)" --parallel $(JOBS)
BUNDLED = kernels_tests amp_tests ddp_tests plugin_tests gpu_tests reference_models_tests \
          trainers_tests defaults_tests memory_tests shares_tests lockstep-vocoder \
          lockstep-run lockstep-bench-passes lockstep-bench-worker

.PHONY: all demo test bench bundle install lint oldest clean
.NOTPARALLEL:

all:
	@$(SETUP) build
	@$(BUILD_TARGETS) --target lockstep_programs

demo: all
	@sh reference_models/demo.sh "$(BUILD)/bin"

test:
	@$(SETUP) test
	@$(BUILD_TARGETS)
	@cd "$(BUILD)" && ctest --output-on-failure --no-tests=error

bench:
	@$(SETUP) bench
	@command -v "$(PYTHON)" >/dev/null || { echo "lockstep: set PYTHON to one with torch"; exit 2; }
	@$(BUILD_TARGETS) --target lockstep_programs lockstep-bench-passes lockstep-bench-worker
	@"$(PYTHON)" benchmarks/run.py --bin "$(BUILD)/bin" --out "$(BUILD)/bench" $(BENCH_ARGS)

bundle:
	@$(SETUP) test
	@$(BUILD_TARGETS) --target $(BUNDLED)
	@sh benchmarks/bundle/pack.sh "$(BUILD)/bin" "$(BUILD)/bundle" $(BUNDLED)

install: all
	@cmake --install "$(BUILD)" $(if $(PREFIX),--prefix "$(PREFIX)")

lint:
	@$(SETUP) lint
	@"$$(sh cmake/setup.sh python)" cmake/lint.py --build "$(BUILD)" --jobs $(JOBS) $(FOLDERS)

oldest:
	@BUILD="$(BUILD)-oldest" sh cmake/setup.sh oldest
	@cmake --build "$(BUILD)-oldest" --parallel $(JOBS) --target lockstep_c

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then cmake --build "$(BUILD)" --target clean; fi
