# Every target sets up what it needs, in .venv.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet
PROTOC = $(BIN)/python -m grpc_tools.protoc -Ilossd/protos=protos $(addprefix lossd/,$(wildcard protos/*.proto)) \
	--python_out=$$tmp --pyi_out=$$tmp --grpc_python_out=$$tmp
IN_TMP = set -e; tmp=$$(mktemp -d); trap 'rm -rf $$tmp' EXIT;

.PHONY: demo compiled test test-shards test-long test-huge test-cupy test-trainers test-deploy examples lint lint-protos stubs bench

demo: .venv/base
	$(BIN)/lossd demo

test: compiled
	$(BIN)/pytest --numprocesses 2 --dist loadfile -k 'not shard'

test-shards: compiled
	$(BIN)/pytest --numprocesses 2 --dist loadfile -k shard

# The bytecode and the kernels, which none of the tests' many servers should have to compile.
compiled: .venv/test
	$(BIN)/python -m compileall -q cli client protos server tests/support
	LOSSD_DEVICE=cpu $(BIN)/python -c 'from lossd.client import PrivateServer; PrivateServer().close()'

test-long: .venv/test
	$(BIN)/pytest -m long

test-huge: .venv/test
	$(BIN)/pytest -m huge

test-cupy: .venv/test
	$(BIN)/pytest -m cupy tests/cuda

test-trainers: .venv/trainers .venv/fbgemm/ready
	$(BIN)/pytest -m 'trainers and not fbgemm' --numprocesses 2 tests/trainers
	.venv/fbgemm/bin/pytest -m fbgemm tests/trainers

# For root on Debian, with micromamba on the PATH.
test-deploy: .venv/test
	deploy/install-check-tools
	$(BIN)/pytest -m deploy

# Two of them download distilgpt2.
examples: .venv/examples
	set -e; for example in $(or $(ONLY),$(wildcard examples/*.py)); do $(BIN)/python $$example; done

# mypy finds a package by its folder's name, hence the link.
lint: .venv/dev .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(IN_TMP) ln -s $(CURDIR) $$tmp/lossd; cd $$tmp; \
	$(BIN)/mypy --config-file lossd/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache \
		-p lossd.protos -p lossd.client -p lossd.server -p lossd.cli
	$(IN_TMP) $(PROTOC); for stub in $$tmp/lossd/protos/*; do \
		cmp $$stub protos/$${stub##*/} || { echo "The stubs are stale: run 'make stubs'."; exit 1; }; \
	done

# Needs buf on the PATH. The .proto files import each other by their place in the installed package.
lint-protos:
	$(IN_TMP) mkdir -p $$tmp/lossd/protos; cp protos/*.proto $$tmp/lossd/protos; cp protos/buf.yaml $$tmp; buf lint $$tmp

stubs: .venv/dev
	$(IN_TMP) $(PROTOC); cp $$tmp/lossd/protos/* protos/

# TRITON_PEER is the folder of triton_peer.py. Without it the rows against Triton are left out.
bench: .venv/test $(if $(TRITON_PEER),.venv/triton)
	$(BIN)/python benchmarks/headline.py \
		$(if $(TRITON_PEER),--triton-peer $(TRITON_PEER) --triton-venv .venv/triton-server) $(ARGS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/test .venv/dev: .venv/%: .venv/base
	$(PIP) --editable '.[$*]'
	touch $@

.venv/examples .venv/trainers: .venv/%: .venv/test
	$(PIP) --editable '.[$*]'
	touch $@

.venv/fbgemm/ready: .venv/base
	$(PYTHON) -m venv .venv/fbgemm
	.venv/fbgemm/bin/pip install --quiet --editable '.[fbgemm]'
	.venv/fbgemm/bin/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

# Any other script in benchmarks/, as in `make bench-sweep`.
bench-%: .venv/test
	$(BIN)/python benchmarks/$*.py $(ARGS)

bench-tables bench-table_limits bench-shards: bench-%: .venv/fbgemm/ready
	.venv/fbgemm/bin/python benchmarks/$*.py $(ARGS)

.venv/triton: .venv/base
	$(TRITON_PEER)/setup-triton .venv/triton-server
	$(PIP) python-rapidjson urllib3 packaging
	$(PIP) --no-deps tritonclient
	touch $@

include gpu.mk
