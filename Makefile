PYTHON ?= python3
EXAMPLE := examples/smollm2-135m-eagle3
PIP := .venv/bin/python -m pip install --quiet --no-compile
# A test that times out takes its process down. That ends the run, with the test's name.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0
# The newer supported vLLM is a folder of the few packages that differ, which goes in front of .venv.
NEXT := .venv-next
ON_NEXT := PYTHONPATH="$(CURDIR)/$(NEXT)"

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Without cached bytecode every start of vLLM takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test test-fast test-next test-next-all soak lint docs setup setup-next

demo: setup
	.venv/bin/python $(EXAMPLE)/demo.py

serve: setup
	$(EXAMPLE)/serve.sh $(ARGS)

test: lint
	.venv/bin/pytest $(PARALLEL) $(ARGS)

test-fast: setup
	.venv/bin/pytest -m 'not slow and not soak' $(ARGS)

test-next: setup-next
	$(ON_NEXT) .venv/bin/pytest tests/engine -m 'next_vllm and not soak' $(PARALLEL) $(ARGS)

test-next-all: setup-next
	$(ON_NEXT) .venv/bin/pytest tests/engine $(PARALLEL) $(ARGS)

soak: test-next-all setup-ascend
	.venv/bin/pytest -m soak $(PARALLEL)
	$(MAKE) test-ascend test-cpu ARGS='-m soak'
	.venv/bin/python -m tests.soak
	.venv/bin/python -m tests.soak.margins
	SOAK_CYCLES=20 SOAK_ROUNDS=1000 .venv/bin/pytest tests/engine/test_weight_updates.py tests/engine/test_data_parallel.py \
		tests/core/test_parity.py
	SOAK_SERVERS=10 .venv/bin/pytest -s tests/core/test_control_statistics.py
	SOAK_LIFETIME=300000 .venv/bin/pytest -s tests/core/test_control_statistics.py -k false_alarms

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: setup
	.venv/bin/python docs/tables.py

setup: .venv/.ready

.venv/.ready: requirements/vllm.txt requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	@# torch goes first and with its dependencies, which differ between its CPU and CUDA builds.
	$(PIP) --constraint requirements/vllm.txt torch
	$(PIP) --no-deps --requirement requirements/vllm.txt --requirement requirements/dev.txt
	$(PIP) --no-deps --no-build-isolation --editable .
	touch $@

setup-next: $(NEXT)/.ready

$(NEXT)/.ready: requirements/vllm-next.txt | .venv/.ready
	rm -rf $(NEXT)
	$(PIP) --no-deps --target $(NEXT) --requirement $<
	touch $@

include ascend.mk
include cpu.mk
