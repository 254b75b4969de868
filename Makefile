# Each target sets up all that it needs in $(VENV), from $(PYTHON), which must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
INSTALL = $(RUN) -m uv pip install --quiet --compile-bytecode --python $(RUN)
CUDA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda)
COMMA := ,

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(RUN) -m mamba_scan bench --before reference --shape 1,2048,1536,16 --rounds 10

test: $(VENV)/.dev
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy

$(VENV)/.uv:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet uv
	touch $@

$(VENV)/.demo: pyproject.toml $(VENV)/.uv
	$(INSTALL) --editable '.$(if $(CUDA),[cuda])'
	touch $@

# With no GPU, JAX's CUDA plugin is enough to lower for one; CUDA's own libraries are not needed.
$(VENV)/.dev: pyproject.toml $(VENV)/.uv
	$(INSTALL) --editable '.[dev$(if $(CUDA),$(COMMA)cuda)]'
	if [ -z "$(CUDA)" ] && [ "$$(uname)" = Linux ]; then \
	    version=$$($(RUN) -c 'import jax; print(jax.__version__)'); \
	    $(INSTALL) --no-deps jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version; \
	fi
	touch $@
