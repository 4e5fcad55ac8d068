# A front to the CMake presets. Each target first installs what it lacks, and says so.
.PHONY: build configure demo test test-slow test-newest test-vllm test-vllm-weights test-training sanitize lint format pack wheel test-wheel test-source-install clean

# Where scripts/setup.sh puts the tools if it cannot use the system's.
export PATH := $(CURDIR)/build/conda/bin:$(PATH)
# With its default shell, an old make looks for commands on the PATH that it started with.
SHELL := bash

build: configure
	cmake --build --preset default

configure:
	@scripts/setup.sh
	@[ -f build/build.ninja ] || cmake --preset default

demo: configure
	cmake --build --preset command
	build/bin/attnc compile examples/sliding_window.attn --arch sm_90 --head-dim 128 -o build/window.bundle
	build/bin/attnc show examples/sliding_window.attn --bind window=300
	build/bin/attnc check build/window.bundle --arch sm_90 --shape 1,2,1024,1024,128 --bind window=300

test: build
	ctest --preset default

test-slow: build
	@scripts/setup.sh lint
	ATTNC_REQUIRE_PTXAS=1 build/venv/bin/python -m pytest -q -n auto --maxprocesses 8 -m slow

test-newest: build
	scripts/test-newest.sh

test-vllm: build
	scripts/test-vllm.sh

# It downloads the weights of SmolLM2.
test-vllm-weights: build
	scripts/test-vllm.sh -rP test/vllm/real_weights.py

# It downloads GPT-2's weights.
test-training: build
	build/venv/bin/python -m pytest -q -s test/release

sanitize: build
	cmake --build --preset sanitized
	ctest --preset sanitized

lint: build
	@scripts/setup.sh lint
	scripts/lint.sh

format:
	@scripts/setup.sh lint
	scripts/lint.sh --fix

pack: build
	scripts/pack.sh

wheel:
	@if scripts/conda.sh >/dev/null; then scripts/wheel.sh; else \
	  echo "wheel: a manylinux wheel needs micromamba, mamba or conda; this one is for systems like yours"; \
	  $(MAKE) build && ATTNC_FROM_BUILD="$(CURDIR)/build" \
	    build/venv/bin/pip wheel --no-deps --no-cache-dir -w dist .; fi

test-wheel: configure wheel
	build/venv/bin/python -m pytest -q test/install/manylinux.py

# `make test` gives pip the binaries of build/. Here pip compiles everything anew, from a git URL.
test-source-install: configure
	ATTNC_TEST_COMPILES=1 build/venv/bin/python -m pytest -q test/install/test_pip.py -k git

clean:
	rm -rf build dist
