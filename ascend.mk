ASCEND_ENV := .venv-ascend
ASCEND_PIP := $(ASCEND_ENV)/bin/python -m pip install --quiet --no-compile --no-deps

.PHONY: test-ascend setup-ascend

ifeq ($(wildcard /dev/davinci_manager),)

TORCH := $(shell grep '^torch==' requirements/vllm.txt)
LOWERING_ENV := $(ASCEND_ENV)/triton-ascend

setup-ascend: $(ASCEND_ENV)/.ready $(LOWERING_ENV)/.ready

test-ascend: setup-ascend
	$(ASCEND_ENV)/bin/python -m pytest tests/ascend $(PARALLEL) $(ARGS)

# Apart from .venv, because with torch_npu installed and no CANN a plain `import torch` fails.
$(ASCEND_ENV)/.ready: requirements/vllm.txt requirements/dev.txt requirements/ascend.txt pyproject.toml
	$(PYTHON) -m venv $(ASCEND_ENV)
	@$(ASCEND_PIP) '$(TORCH)+cpu' || { echo 'torch_npu needs the CPU build of torch, $(TORCH)+cpu.' \
		'Point pip at an index that has it, with PIP_EXTRA_INDEX_URL.' >&2; exit 1; }
	$(ASCEND_PIP) --requirement requirements/vllm.txt --requirement requirements/dev.txt \
		--requirement requirements/ascend.txt
	TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(ASCEND_PIP) --no-build-isolation --editable .
	touch $@

# Huawei's compiler for our Triton kernels. It calls itself `triton` too, so it cannot share an environment.
$(LOWERING_ENV)/.ready: requirements/triton-ascend.txt | $(ASCEND_ENV)/.ready
	$(PYTHON) -m venv $(LOWERING_ENV)
	$(LOWERING_ENV)/bin/python -m pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

else

# With an NPU: the installed vllm-ascend, whose packages stay as they are. pytest and this project go into a folder.
# The Makefile puts .venv first on the PATH, and that has no torch_npu.
ASCEND_PYTHON := PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" $(PYTHON)
ASCEND_TOOLS := $(CURDIR)/$(ASCEND_ENV)/tools
ON_NPU := PYTHONPATH="$(CURDIR):$(ASCEND_TOOLS)$${PYTHONPATH:+:$$PYTHONPATH}" $(ASCEND_PYTHON)

# The report matters most when a test fails, so it is written either way.
test-ascend: $(ASCEND_TOOLS)/.ready
	rm -f $(ASCEND_ENV)/results.xml
	$(ON_NPU) -m pytest tests/ascend -raP --junit-xml $(ASCEND_ENV)/results.xml $(ARGS); status=$$?; \
		$(ON_NPU) -m tests.ascend.report $(ASCEND_ENV)/results.xml ascend-report.md && exit $$status

$(ASCEND_TOOLS)/.ready: requirements/dev.txt pyproject.toml
	rm -rf $(ASCEND_TOOLS)
	$(ASCEND_PYTHON) -m pip install --quiet --target $(ASCEND_TOOLS) --constraint requirements/dev.txt pytest hypothesis
	$(ASCEND_PYTHON) -m pip install --quiet --target $(ASCEND_TOOLS) --no-deps .
	touch $@

endif
