PYTHON ?= python3
TORCH ?= torch==2.13.0
# `make release-check` tests on this, and on the oldest that pyproject.toml admits.
NEWEST_TORCH ?= torch==2.14.*
PYTEST ?= -n 2 --dist loadfile
# The newest Python 3.12+ here, if there is one: it gets the newest zarr, and no torch.
NEWEST = $(shell sh .ci/newest-python)
MINIO = $(or $(ZCKPT_MINIO),$(shell command -v minio),$(CURDIR)/.tools/minio/bin/minio)
PACKAGING = pyproject.toml setup.py $(shell find zckpt -name '*.[ch]')

.PHONY: demo test test-without-torch test-integrations test-cluster test-gpu lint bench release-check
.PHONY: cpu-torch minio zarrita nfs-kernel

demo: .venv/.demo
	.venv/bin/python examples/demo.py

test: .venv/.dev minio zarrita
	ZCKPT_MINIO=$(wildcard $(MINIO)) ZCKPT_ZARRITA=$(wildcard $(CURDIR)/.tools/zarrita) .venv/bin/python -m pytest $(PYTEST)

test-without-torch: .venv-readers/.ready
	ZCKPT_REQUIRE_MINIO= .venv-readers/bin/python -m pytest $(PYTEST)

test-integrations: .venv-integrations/.ready minio
	ZCKPT_MINIO=$(wildcard $(MINIO)) .venv-integrations/bin/python -m pytest $(PYTEST) tests/integrations

test-cluster: .venv/.dev minio nfs-kernel
	ZCKPT_MINIO=$(wildcard $(MINIO)) .venv/bin/python -m pytest $(PYTEST) tests/cluster

# Installs nothing. The Python at hand needs torch with CUDA, zckpt's dependencies, pytest and cloudpickle.
test-gpu:
	$(PYTHON) -m tests.gpu

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/.dev minio
	.venv/bin/pip install -q --group bench
	ZCKPT_MINIO=$(wildcard $(MINIO)) .venv/bin/python -m benchmarks $(BENCH)

# STAGES picks some of: compatibility install oldest newest.
release-check:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' NEWEST_TORCH='$(NEWEST_TORCH)' bash .ci/release-check $(STAGES)

# Run this before any other target to get torch without its several GB of CUDA libraries.
cpu-torch:
	for venv in .venv .venv-integrations; do \
		$(PYTHON) -m venv $$venv && \
		$$venv/bin/pip install -q --no-deps --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' || exit; done

.venv/.demo: $(PACKAGING)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q 'pip>=25.1'
	.venv/bin/pip install -q '$(TORCH)' -e '.[torch]'
	touch $@

.venv/.dev: .venv/.demo
	.venv/bin/pip install -q '$(TORCH)' -e '.[all]' --group dev
	touch $@

.venv-readers/.ready: $(PACKAGING)
	$(or $(NEWEST),$(PYTHON)) -m venv .venv-readers
	.venv-readers/bin/pip install -q 'pip>=25.1'
	.venv-readers/bin/pip install -q -e . --group readers
	touch $@

# The frameworks of the second group would bring a torch of their own, or compile for a GPU.
.venv-integrations/.ready: $(PACKAGING)
	$(PYTHON) -m venv .venv-integrations
	.venv-integrations/bin/pip install -q 'pip>=25.1'
	.venv-integrations/bin/pip install -q '$(TORCH)' -e '.[all]' --group integrations
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu \
		.venv-integrations/bin/pip install -q --no-deps --no-build-isolation --group integrations-without-dependencies
	touch $@

# Without these three, the tests that need them skip and say so.
minio:
	@if [ ! -x '$(MINIO)' ] && command -v micromamba >/dev/null; then \
		micromamba create -q -y -p '$(CURDIR)/.tools/minio' -c conda-forge minio-server; fi

zarrita:
	@if [ ! -d .tools/zarrita/node_modules/zarrita ] && command -v npm >/dev/null; then \
		npm install --silent --no-audit --no-fund --prefix .tools/zarrita zarrita@0.7; fi

nfs-kernel:
	@[ ! -f .ci/nfs-kernel ] || sh .ci/nfs-kernel
