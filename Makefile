# Every target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Many tests wait for other processes, so two at a time is about twice as fast.
JOBS ?= --numprocesses 2 --dist worksteal
SOURCES := pyproject.toml setup.py constraints.txt $(shell find core server client -name '*.[ch]')
PROGRAMS := .venv-programs
ADAPTERS := .venv-adapters
# The last that the classifiers in pyproject.toml name.
NEWEST_PYTHON := 3.15
PROTOC := ../.venv-stubs/bin/python -W ignore -m grpc_tools.protoc -I. --python_out=. --pyi_out=.
export PATH := $(CURDIR)/$(PROGRAMS)/bin:$(PATH)

.PHONY: profile demo test test-numpy test-slow test-adapters test-gpu programs docs lint format stubs clean

demo: $(VENV)/demo.installed
	$(BIN)/apex-replay demo

test: $(VENV)/dev.installed
	$(BIN)/pytest $(JOBS)

# Where a test runs against both, the Local stands for the service too, but for windows.
# Of the long tests that interrupt a Local at every moment, one is enough here.
test-numpy: $(VENV)/dev.installed
	APEX_REPLAY_KERNELS=numpy $(BIN)/pytest $(JOBS) -m core \
		-k '(not grpc or windows) and not (interrupts and slow and not memory)'

# Most in tests/slow run images and clusters, which need the machine to themselves.
BUILDING := $(patsubst %,tests/slow/test_%.py,frameworks packaging sanitizer other_clients names)
test-slow: $(VENV)/dev.installed test-adapters
	$(BIN)/pytest $(JOBS) -m slow --ignore tests/slow
	$(BIN)/pytest $(JOBS) --dist loadfile -m slow $(BUILDING)
	$(BIN)/pytest -m slow tests/slow $(BUILDING:%=--ignore %)

# Stable-Baselines3, TorchRL, Minari and PettingZoo are large, so they get their own environment.
test-adapters: $(ADAPTERS)/installed
	$(ADAPTERS)/bin/pytest $(JOBS) -m slow tests/adapters

# These skip where there is no CUDA GPU. Those of JAX and CuPy need them installed there too.
test-gpu: $(ADAPTERS)/installed
	$(ADAPTERS)/bin/pytest tests/gpu

# What the slow tests need and Debian lacks. Only this target needs micromamba.
programs: $(PROGRAMS)/installed

# Flame graphs of a learner and its shard, in build/profile. WORKLOAD is tiny, vector or atari.
profile: $(VENV)/profile.installed
	$(BIN)/python benchmarks/profiles.py $(WORKLOAD)

include benchmarks/peers/rules.mk

# The manual as a site, in build/site. A broken link or docstring fails the build.
docs: $(VENV)/docs.installed
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

format: $(VENV)/dev.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Stubs from a newer generator do not import on protobuf 4.25. This one needs Python 3.11 or 3.12.
stubs: .venv-stubs/installed
	cd proto && $(PROTOC) --grpc_python_out=. apex_replay_proto/v1/*.proto
	cd proto && $(PROTOC) apex_replay_proto/standard/*.proto

clean:
	rm -rf $(VENV) $(PROGRAMS) $(ADAPTERS) .venv-stubs build dist *.egg-info
	find core server client -name '*.so' -delete

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"apex-replay needs Python 3.11 or later; name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: $(SOURCES) | $(BIN)/python
	@echo "Installing apex-replay[$*] into $(VENV)"
	@$(INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(ADAPTERS)/installed: $(SOURCES)
	$(PYTHON) -m venv $(ADAPTERS)
	$(ADAPTERS)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint constraints.txt --editable '.[dev-adapters]'
	@touch $@

$(PROGRAMS)/installed: Makefile
	micromamba create --quiet --yes --prefix $(CURDIR)/$(PROGRAMS) --channel conda-forge \
		docker-compose etcd grpcurl kubernetes-client=1.34 kubernetes-server=1.34 prometheus
	micromamba create --quiet --yes --prefix $(CURDIR)/$(PROGRAMS)/python --channel conda-forge \
		'python=$(NEWEST_PYTHON).*=*_cp$(subst .,,$(NEWEST_PYTHON))'
	ln -sf ../python/bin/python3 $(PROGRAMS)/bin/python$(NEWEST_PYTHON)
	@touch $@

.venv-stubs/installed:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/python -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	@touch $@
