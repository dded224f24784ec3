# A front for CMake. Each goal installs what it lacks, so any of them works on a fresh machine.
#   CMAKE_PREFIX_PATH=/path/to/libtorch   use that LibTorch
#   CMAKE_ARGS="-DLOCKSTEP_CUDA=OFF"      pass options to CMake
#   PREFIX=~/.local                       install there
#   FOLDERS="amp tests/amp"               lint only these
BUILD ?= build
JOBS ?= $(shell nproc)
SETUP = BUILD="$(BUILD)" sh cmake/setup.sh
BUILD_TARGETS = cmake --build "$(BUILD)" --parallel $(JOBS)

.PHONY: all demo test install lint clean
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

install: all
	@cmake --install "$(BUILD)" $(if $(PREFIX),--prefix "$(PREFIX)")

lint:
	@$(SETUP) lint
	@"$$(sh cmake/setup.sh python)" cmake/lint.py --build "$(BUILD)" --jobs $(JOBS) $(FOLDERS)

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then cmake --build "$(BUILD)" --target clean; fi
