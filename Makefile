# `make demo` and `make test` do all the set-up. docs/development.md lists the other targets.
PYTHON ?= python3
BUILD ?= build
CMAKE_ARGS ?=
# A compiler process takes up to 1 GB.
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The largest tests take 10 GB each, of the GPU's memory if there is one.
TEST_JOBS ?= 2
HOSTS ?= megatron rectools sglang torchrec torchtitan vllm
HOST_PYTHON ?= 3.12

# Looked up before .venv is on the path: its packages are the ones to reuse.
OUTER_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(CURDIR)/.venv/bin:$(PATH)
MAKEFLAGS += --no-print-directory

RUNTIME := 'torch>=2.10' numpy 'packaging>=26'
TESTING := pytest pytest-xdist hypothesis matplotlib 'transformers>=5.17' accelerate peft -r examples/requirements.txt
LINTERS := 'clang-format==23.*' 'clang-tidy==23.*' 'ruff==0.17.*' 'mypy==2.5.*' pandas-stubs types-tqdm
NATIVE_FILES = $(shell find bindings examples include src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

# $(call compile,<requirements>,<CMake options>)
define compile
	@"$(OUTER_PYTHON)" tools/setup_env.py $(1)
	@env cmake -S . -B $(BUILD) -DHYPERFUSE_TORCH=ON -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" $(2) $(CMAKE_ARGS)
	@env cmake --build $(BUILD) --parallel $(JOBS)
	@env cmake --install $(BUILD) --component python --prefix python --strip
endef

.PHONY: demo test install-hosts test-hosts release sanitize check-arm check-packages build build-tests \
	bench pack lint-quick lint format clean
.NOTPARALLEL:

demo: build
	.venv/bin/python -m hyperfuse demo

test: build-tests
	$(BUILD)/tests/cpp/core_tests --gtest_brief=1
	@env ctest --test-dir $(BUILD) --tests-regex ^release_ --output-on-failure
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest --numprocesses $(TEST_JOBS) --dist worksteal

# Their pins conflict, so each gets an environment. uv shares the files between them.
install-hosts:
	@"$(OUTER_PYTHON)" tools/setup_env.py uv
	for host in $(HOSTS); do \
		uv venv --quiet --allow-existing --python "$(HOST_PYTHON)" $(BUILD)/hosts/$$host && \
		uv pip install --quiet --python $(BUILD)/hosts/$$host -r tests/hosts/$$host.txt numpy pytest hypothesis || exit; \
	done
	$(if $(filter sglang,$(HOSTS)),uv pip install --quiet --python $(BUILD)/hosts/sglang --no-deps sglang==1.0.1)
	$(if $(filter torchrec,$(HOSTS)),uv pip install --quiet --python $(BUILD)/hosts/torchrec --no-deps torchrec==1.9.2)

test-hosts: build install-hosts
	for host in $(HOSTS); do \
		OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/python" $(BUILD)/hosts/$$host/bin/python -m pytest \
			--disable-warnings tests/hosts/test_$$host.py || exit; \
	done

release: build-tests
	git diff --quiet HEAD
	.venv/bin/python tests/releases/record.py . tests/releases/$$(git rev-parse --short=7 HEAD)

sanitize:
	@"$(OUTER_PYTHON)" tools/setup_env.py pip
	@env cmake -S . -B $(BUILD)/sanitized -DCMAKE_BUILD_TYPE=None -DHYPERFUSE_SANITIZE=ON \
		-DHYPERFUSE_CUDA=OFF -DHYPERFUSE_TESTS=ON
	@env cmake --build $(BUILD)/sanitized --parallel $(JOBS)
	$(BUILD)/sanitized/tests/cpp/core_tests --gtest_brief=1

check-arm:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(LINTERS)
	tools/check_arm.sh $(BUILD) $(JOBS)

check-packages: build
	@"$(OUTER_PYTHON)" tools/setup_env.py scikit-build-core 'pip>=23.1'
	tools/check_packages.sh $(BUILD)

bench: build
	.venv/bin/python -m hyperfuse bench

build:
	$(call compile,$(RUNTIME),)

build-tests:
	$(call compile,$(RUNTIME) $(TESTING),-DHYPERFUSE_TESTS=ON)

pack: build-tests
	rm -rf dist/hyperfuse
	mkdir -p dist/hyperfuse/tests
	cp -R python/hyperfuse LICENSE README.md docs examples pyproject.toml tools/run_tests.sh dist/hyperfuse
	cp -R tests/conftest.py tests/python tests/releases dist/hyperfuse/tests
	strip -o dist/hyperfuse/tests/core_tests $(BUILD)/tests/cpp/core_tests
	tar -czf dist/hyperfuse.tar.gz --exclude=__pycache__ -C dist hyperfuse
	rm -rf dist/hyperfuse

# These need no build. mypy reads the types of the packages that the source imports.
lint-quick:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(RUNTIME) $(TESTING) $(LINTERS)
	.venv/bin/python -m ruff format --check .
	.venv/bin/python -m ruff check .
	@env clang-format --dry-run --Werror $(NATIVE_FILES)
	.venv/bin/python -m mypy
	for example in add_mhc hosts recommend scaling train_mhc; do .venv/bin/python -m mypy examples/$$example || exit; done

lint: lint-quick build-tests
	tools/tidy.sh $(BUILD) $(JOBS)

format:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(LINTERS)
	.venv/bin/python -m ruff format .
	.venv/bin/python -m ruff check --fix .
	@env clang-format -i $(NATIVE_FILES)

clean:
	rm -rf $(BUILD) dist python/hyperfuse/_kernels.so
