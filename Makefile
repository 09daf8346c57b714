PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint peers

demo: $(VENV)/.installed
	$(VENV)/bin/shieldkit demo

test: $(VENV)/.installed-tools
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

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
	$(VENV)/bin/python $(INSTALL) --editable '.[test,lint]'
	touch $@
