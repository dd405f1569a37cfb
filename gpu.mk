# `make gpu-check` needs no network and installs nothing: see docs/gpu.md.

PYTHON ?= python3
WHEELS ?= .whl
GPU_MAKE := $(MAKE) --file $(lastword $(MAKEFILE_LIST)) --no-print-directory
GPU_SITE := $(CURDIR)/build/gpu-check
GPU_ENV := PYTHONPATH=$(GPU_SITE) PYTHONUNBUFFERED=1
GPU_PYTEST := -m pytest --gpu --quiet -p no:cacheprovider
# A process for each file, since a server compiles CuPy's kernels one at a time.
GPU_FIRST_TESTS := $(addprefix gpu-,$(wildcard tests/cuda/kernels/test_*.py) tests/torch_adapter/resident/test_devices.py)
GPU_TESTS := $(addprefix gpu-,$(wildcard $(addsuffix /test_*.py,tests/ops tests/cuda tests/parameters)))
# On an interrupt pytest still reports the failures so far.
GPU_LIMIT := timeout --signal INT --kill-after 10 240
SANITIZERS := $(addprefix gpu-,memcheck racecheck synccheck)
DEPENDENCIES = $(shell $(PYTHON) -c 'import json, tomllib; \
	print(*map(json.dumps, tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]))')
DOWNLOAD := $(PYTHON) -m pip download --quiet --only-binary=:all: --python-version 3.12 --dest $(WHEELS) \
	$(foreach glibc,2_17 2_27 2_28,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64

.PHONY: gpu-check gpu-wheels gpu-site gpu-bench $(GPU_FIRST_TESTS) $(GPU_TESTS) $(SANITIZERS)

# The most telling first. Checks run side by side, and the benchmark alone. No failure keeps the others from running.
gpu-check: gpu-site
	failed=0; for targets in '$(GPU_FIRST_TESTS)' gpu-bench '$(GPU_TESTS) $(SANITIZERS)'; do \
		$(GPU_MAKE) --keep-going --jobs $$([ "$$targets" = gpu-bench ] || echo --output-sync) $$targets || failed=1; \
	done; exit $$failed

# All but CuPy, PyTorch, Numba, NumPy and pytest, which must stay the machine's own.
gpu-wheels:
	rm -f $(WHEELS)/*.whl
	$(DOWNLOAD) $(filter-out "numba%,$(DEPENDENCIES)) onnx trustme
	$(DOWNLOAD) --no-deps liger-kernel pytest-timeout
	rm $(WHEELS)/numpy-*.whl

# Python finds the checkout by a link with the package's name.
gpu-site:
	rm -rf $(GPU_SITE) && mkdir -p $(GPU_SITE)/lossd
	ln -s $(addprefix $(CURDIR)/,cli client protos server) $(GPU_SITE)/lossd
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile \
		--target $(GPU_SITE) $(WHEELS)/*.whl)

$(GPU_FIRST_TESTS) $(GPU_TESTS): gpu-%:
	$(GPU_ENV) $(GPU_LIMIT) $(PYTHON) $(GPU_PYTEST) $*

$(SANITIZERS): gpu-%:
	$(GPU_ENV) $(GPU_LIMIT) compute-sanitizer --tool $* --error-exitcode 1 --report-api-errors no \
		$(PYTHON) $(GPU_PYTEST) tests/cuda/kernels

gpu-bench:
	$(GPU_ENV) $(PYTHON) benchmarks/gpu.py
