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

.PHONY: all demo test bench install lint clean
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
	@$(SETUP) test
	@command -v "$(PYTHON)" >/dev/null || { echo "lockstep: set PYTHON to one with torch"; exit 2; }
	@$(BUILD_TARGETS) --target lockstep-bench-passes lockstep-bench-worker
	@"$(PYTHON)" benchmarks/run.py --bin "$(BUILD)/bin" --out "$(BUILD)/bench" $(BENCH_ARGS)

install: all
	@cmake --install "$(BUILD)" $(if $(PREFIX),--prefix "$(PREFIX)")

lint:
	@$(SETUP) lint
	@"$$(sh cmake/setup.sh python)" cmake/lint.py --build "$(BUILD)" --jobs $(JOBS) $(FOLDERS)

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then cmake --build "$(BUILD)" --target clean; fi
