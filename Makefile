PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
RAY_VENV ?= .venv-ray
INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-ray lint docs peers

demo: $(VENV)/.installed
	$(VENV)/bin/shieldkit demo

test: $(VENV)/.installed-tools
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile

# Ray pins an older Gymnasium, so it has its own environment, where the core is tested too.
test-ray: $(RAY_VENV)/.installed-ray
	$(RAY_VENV)/bin/python -m pytest tests/core tests/wrappers
	$(RAY_VENV)/bin/python -m pytest tests/ray

lint: $(VENV)/.installed-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed-tools
	$(VENV)/bin/mkdocs build --strict

# The benchmarks' own environment, which holds the peers beside shieldkit.
peers:
	$(MAKE) VENV=$(PEERS) $(PEERS)/.installed
	$(PEERS)/bin/python $(INSTALL) --requirement benchmarks/peers.txt
	$(PEERS)/bin/python $(INSTALL) --no-deps masa-safe-rl==0.3.6

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(INSTALL) --editable .
	touch $@

$(VENV)/.installed-tools: $(VENV)/.installed
	$(VENV)/bin/python $(INSTALL) --editable '.[test,lint,docs]'
	touch $@

$(RAY_VENV)/.installed-ray: pyproject.toml constraints-ray.txt
	$(PYTHON) -m venv $(RAY_VENV)
	$(RAY_VENV)/bin/python -m pip install --quiet --constraint constraints-ray.txt --editable '.[test-ray]'
	touch $@
