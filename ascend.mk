PYTHON ?= python3
ASCEND_ENV := .venv-ascend
ASCEND_PIP := $(ASCEND_ENV)/bin/python -m pip install --quiet --no-compile --no-deps

.PHONY: test-ascend

ifeq ($(wildcard /dev/davinci_manager),)

test-ascend: $(ASCEND_ENV)/.ready
	$(ASCEND_ENV)/bin/python -m pytest tests/ascend --numprocesses 2 --dist loadfile $(ARGS)

# Apart from .venv, because with torch_npu installed and no CANN a plain `import torch` fails.
$(ASCEND_ENV)/.ready: requirements/vllm.txt requirements/dev.txt requirements/ascend.txt pyproject.toml
	$(PYTHON) -m venv $(ASCEND_ENV)
	$(ASCEND_PIP) --requirement requirements/vllm.txt --requirement requirements/dev.txt \
		--requirement requirements/ascend.txt
	@$(ASCEND_ENV)/bin/python -c 'import sys; from importlib.metadata import version; \
		"+cpu" in version("torch") or sys.exit("torch_npu needs a CPU build of torch: point pip at an index with one.")'
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(ASCEND_PIP) --no-build-isolation --editable .
	touch $@

else

# With an NPU: the installed vllm-ascend, whose packages stay as they are. pytest and this project go into a folder.
# The Makefile puts .venv first on the PATH, and that has no torch_npu.
ASCEND_PYTHON := PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" $(PYTHON)
ASCEND_TOOLS := $(CURDIR)/$(ASCEND_ENV)/tools

test-ascend: $(ASCEND_TOOLS)/.ready
	PYTHONPATH="$(CURDIR):$(ASCEND_TOOLS)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(ASCEND_PYTHON) -m pytest tests/ascend -raP $(ARGS)

$(ASCEND_TOOLS)/.ready: requirements/dev.txt pyproject.toml
	rm -rf $(ASCEND_TOOLS)
	$(ASCEND_PYTHON) -m pip install --quiet --target $(ASCEND_TOOLS) --constraint requirements/dev.txt pytest hypothesis
	$(ASCEND_PYTHON) -m pip install --quiet --target $(ASCEND_TOOLS) --no-deps .
	touch $@

endif
