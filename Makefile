# `make demo` and `make test` do all the set-up. docs/development.md lists the other targets.
PYTHON ?= python3
BUILD ?= build
CMAKE_ARGS ?=
# native, all, or compute capabilities such as 89 or '80;90'.
ARCHITECTURES ?= native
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
TESTING := pytest pytest-xdist hypothesis matplotlib 'transformers>=5.17' accelerate peft griffelib -r examples/requirements.txt
LINTERS := 'clang-format==23.*' 'clang-tidy==23.*' 'ruff==0.17.*' 'mypy==2.5.*' pandas-stubs types-tqdm
PACKAGING := 'scikit-build-core>=1' build auditwheel twine uv
DOCS := 'mkdocs==1.6.*' 'mkdocs-material==9.*' 'mkdocstrings-python==2.*' 'ruff==0.17.*'
NATIVE_FILES = $(shell find bindings examples include src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
CONDA_CREATE := micromamba create --quiet --yes --channel conda-forge --prefix

# $(call compile,<requirements>,<CMake options>)
define compile
	@"$(OUTER_PYTHON)" tools/setup_env.py $(1)
	@env cmake -S . -B $(BUILD) -DHYPERFUSE_TORCH=ON -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
		-UHYPERFUSE_CUDA -DHYPERFUSE_CUDA_ARCHITECTURES="$(ARCHITECTURES)" $(2) $(CMAKE_ARGS)
	@env cmake --build $(BUILD) --parallel $(JOBS)
	@env cmake --install $(BUILD) --component python --prefix python --strip
endef

.PHONY: demo test install-hosts test-hosts release sanitize check-arm toolchain wheel check-packages docs \
	build build-tests bench pack lint-quick lint format clean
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
		uv venv --quiet --allow-existing --python "$(HOST_PYTHON)" build/hosts/$$host && \
		uv pip install --quiet --python build/hosts/$$host -r tests/hosts/$$host.txt numpy pytest hypothesis || exit; \
	done
	$(if $(filter sglang,$(HOSTS)),uv pip install --quiet --python build/hosts/sglang --no-deps sglang==1.0.1)
	$(if $(filter torchrec,$(HOSTS)),uv pip install --quiet --python build/hosts/torchrec --no-deps torchrec==1.9.2)

test-hosts: build install-hosts
	for host in $(HOSTS); do \
		OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/python" build/hosts/$$host/bin/python -m pytest \
			--disable-warnings tests/hosts/test_$$host.py || exit; \
	done

release: build-tests
	git diff --quiet HEAD
	.venv/bin/python tests/releases/record.py . tests/releases/$$(git rev-parse --short=7 HEAD)

sanitize:
	@"$(OUTER_PYTHON)" tools/setup_env.py pip
	@env cmake -S . -B build/sanitized -DCMAKE_BUILD_TYPE=None -DHYPERFUSE_SANITIZE=ON \
		-DHYPERFUSE_CUDA=OFF -DHYPERFUSE_TESTS=ON
	@env cmake --build build/sanitized --parallel $(JOBS)
	build/sanitized/tests/cpp/core_tests --gtest_brief=1

check-arm:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(LINTERS)
	tools/check_arm.sh build $(JOBS)

# The compilers and the old libraries that cmake/manylinux.cmake names.
toolchain: build/toolchain/installed
build/toolchain/installed:
	@command -v micromamba >/dev/null || { echo "Expected micromamba on the path, got none." >&2; exit 1; }
	$(CONDA_CREATE) "$(CURDIR)/$(@D)/compilers" gxx_linux-64=12 sysroot_linux-64=2.28 patchelf \
		cuda-version=13.0 cuda-nvcc cuda-cudart-static cuda-cccl
	$(CONDA_CREATE) "$(CURDIR)/$(@D)/runtime" libstdcxx-ng=7.5 libgcc
	touch $@

wheel: toolchain
	@"$(OUTER_PYTHON)" tools/setup_env.py $(RUNTIME) $(PACKAGING)
	tools/build_wheel.sh $(JOBS)

check-packages: wheel
	tools/check_packages.sh

docs:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(DOCS)
	.venv/bin/python tools/docs/fill_pages.py
	rm -rf build/site-pages
	mkdir -p build/site-pages
	cp -R README.md CHANGELOG.md LICENSE docs examples include build/site-pages
	.venv/bin/python -m mkdocs build

bench: build
	.venv/bin/python -m hyperfuse bench

build:
	$(call compile,$(RUNTIME),)

build-tests:
	$(call compile,$(RUNTIME) $(TESTING),-DHYPERFUSE_TESTS=ON)

pack: ARCHITECTURES = all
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
	for example in add_mhc hosts recommend scaling train_mhc tutorials; do .venv/bin/python -m mypy examples/$$example || exit; done

lint: lint-quick build-tests
	tools/tidy.sh $(BUILD) $(JOBS)

format:
	@"$(OUTER_PYTHON)" tools/setup_env.py $(LINTERS)
	.venv/bin/python -m ruff format .
	.venv/bin/python -m ruff check --fix .
	@env clang-format -i $(NATIVE_FILES)

clean:
	rm -rf build $(BUILD) dist python/hyperfuse/_kernels.so
