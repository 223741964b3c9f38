CPU_ENV := .venv-cpu

.PHONY: test-cpu setup-cpu

# The Makefile puts .venv first on the PATH, and that has vLLM's standard wheel.
USERS_PYTHON := PATH="$(subst $(CURDIR)/.venv/bin:,,$(PATH))" $(PYTHON)
USERS_VLLM := $(shell $(USERS_PYTHON) -c 'from importlib.metadata import version; print(version("vllm"))' 2>/dev/null)

ifeq ($(findstring cpu,$(USERS_VLLM)),)

setup-cpu: $(CPU_ENV)/.ready

test-cpu: setup-cpu
	PYTHONPATH="$(CURDIR)/$(CPU_ENV)" .venv/bin/pytest tests/cpu $(ARGS)

# A folder that goes in front of .venv. docs/cpu.md says what it leaves out. The tests use the first head size, the
# example the second, and the larger shapes of `bench` the third.
$(CPU_ENV)/.ready: requirements/vllm.txt $(shell find tests/cpu/backend -type f) | .venv/.ready
	rm -rf $(CPU_ENV)
	tests/cpu/backend/build.sh .venv/bin/python $(CPU_ENV) 32 64 128
	touch $@

else

# With an installed CPU build of vLLM, whose packages stay as they are. pytest and this project go into a folder.
CPU_TOOLS := $(CURDIR)/$(CPU_ENV)/tools

setup-cpu: $(CPU_TOOLS)/.ready

test-cpu: setup-cpu
	PYTHONPATH="$(CURDIR):$(CPU_TOOLS)" $(USERS_PYTHON) -m pytest tests/cpu $(ARGS)

$(CPU_TOOLS)/.ready: requirements/dev.txt pyproject.toml
	rm -rf $(CPU_ENV)
	$(USERS_PYTHON) -m pip install --quiet --target $(CPU_TOOLS) --constraint requirements/dev.txt pytest hypothesis
	$(USERS_PYTHON) -m pip install --quiet --target $(CPU_TOOLS) --no-deps .
	touch $@

endif
