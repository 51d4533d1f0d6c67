# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, and each would compile all of shrink again.
unexport PYTHONDONTWRITEBYTECODE

# $(call install,FOLDER,EXTRAS)
define install
	test -x $(1)/bin/python || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check $(2)
	touch $@
endef
# One optional group's requirements, without shrink's own.
group = $$($(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))\
['project']['optional-dependencies']['$(1)'])")

.PHONY: demo test test-slow test-hub test-quick golden lint bench bench-gpu bench-quality

demo: .venv/.core
	$(BIN)/python benchmarks/demo.py

test: .venv/.dev .venv-hub/.ready
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/hub -m "not slow"
	$(HUB_TESTS) -m "not slow"

test-slow: .venv/.dev .venv-hub/.ready
	$(BIN)/python -m pytest -n 2 --ignore tests/hub --dist loadfile -m slow
	$(HUB_TESTS) -m slow

# With the variable set, a missing keras-hub fails the tests instead of skipping them.
HUB_TESTS := SHRINK_TEST_HUB=1 .venv-hub/bin/python -m pytest -n 2 --dist loadfile tests/hub

test-hub: .venv-hub/.ready
	$(HUB_TESTS) -m "not slow"

# For the working loop: under two minutes on two cores.
QUICK := tests/planner tests/formats tests/test_structure.py tests/test_sizes.py \
	tests/ir tests/passes/test_exact.py tests/passes/test_lean_update.py tests/passes/test_int8.py \
	tests/estimator/test_costs.py tests/runtime/test_recompute.py tests/quality/test_scoring.py

test-quick: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(QUICK)

golden: .venv/.core
	$(BIN)/python -m tests.golden.plans $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# TORCH=1 adds PyTorch's checkpoints, for a download of several gigabytes.
bench: .venv/.core $(if $(TORCH),.venv-torch/.ready)
	$(BIN)/python benchmarks/compare.py $(if $(TORCH),--torch .venv-torch/bin/python) $(ARGS)

# HUB=1 runs it where KerasHub is, which adds that workload.
bench-gpu: $(if $(HUB),.venv-hub/.ready,.venv/.bench) .venv-xla/.ready
	SHRINK_XLA_PYTHON=.venv-xla/bin/python $(if $(HUB),.venv-hub/bin,$(BIN))/python \
		benchmarks/gpu.py $(ARGS)

bench-quality: .venv/.bench
	$(BIN)/python benchmarks/quality.py $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	$(call install,.venv,-c constraints.txt -e .)

.venv/.dev: pyproject.toml constraints.txt
	$(call install,.venv,-c constraints.txt -e '.[dev]')

.venv/.bench: pyproject.toml constraints.txt
	$(call install,.venv,-c constraints.txt -e '.[bench]')

# KerasHub needs an older Keras than the rest is tested on.
.venv-hub/.ready: pyproject.toml constraints-hub.txt
	$(call install,.venv-hub,-c constraints-hub.txt -e '.[hub]' pytest pytest-xdist)

# JAX and PyTorch need other CUDA libraries than TensorFlow does.
.venv-xla/.ready: pyproject.toml
	$(call install,.venv-xla,$(call group,bench-gpu))

.venv-torch/.ready: pyproject.toml constraints.txt
	$(call install,.venv-torch,-c constraints.txt $(call group,bench-torch))
