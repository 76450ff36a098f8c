PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock
TALLY := .venv/tally/bin/tally

.PHONY: demo test lint lint-containers benchmark benchmark-defenses fleet paper reprogramming matrix boundary install

demo: install
	$(BIN)/gmlaas demo $(DEMO_ARGS)

# A file's tests stay in one process, so that its servers and environments are built once.
test: install
	$(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# tally, for its hadolint and BuildKit rules. Its slow checks would ask a registry about the base image.
lint-containers: $(TALLY)
	$(TALLY) lint --slow-checks=off --ignore 'tally/*' Dockerfile.server Dockerfile.attacker

benchmark: install
	$(BIN)/python -m benchmarks --out experiments/results/throughput/servers.json $(BENCHMARK_ARGS)
	$(BIN)/python -m experiments.tables

benchmark-defenses: install
	$(BIN)/python -m benchmarks.defenses --out experiments/results/throughput/defenses.json $(BENCHMARK_ARGS)
	$(BIN)/python -m experiments.tables

fleet: install
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m experiments.tables

# Runs the studies in experiments/studies/$(1) into out/studies/, and fills the docs' tables. Tuning studies sort first.
# Only the records are copied to experiments/results/, with the plots that are there because the docs show them.
define studies
	for study in $(sort $(wildcard experiments/studies/$(1)/*.toml)); do \
	    name=$$(basename $$study .toml); \
	    $(BIN)/gmlaas experiment $$study --out out/studies/$$name --cache out/cache $(EXPERIMENT_ARGS) || exit; \
	    mkdir -p experiments/results/$$name; \
	    for file in records.jsonl $$(ls experiments/results/$$name | grep '\.png$$'); do \
	        cp out/studies/$$name/$$file experiments/results/$$name/ || exit; \
	    done; \
	done
	$(BIN)/python -m experiments.tables
endef

paper: install
	$(call studies,trident)

reprogramming: install
	$(call studies,reprogramming)

matrix: install
	$(call studies,guard)

boundary: install
	$(call studies,boundary)

install: .venv/installed

# PyPI's torch for Linux brings 3 GB of CUDA, so it is taken only with GPU=1, or where PyTorch's index is out of reach.
.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock uv
ifndef GPU
	$(INSTALL) --no-deps --torch-backend cpu torch || echo "Taking torch from PyPI instead."
endif
	$(INSTALL) --editable '.[dev]'
	touch $@

# In an environment of its own, so that it stays out of the lock file.
$(TALLY): | .venv/installed
	$(PYTHON) -m venv .venv/tally
	.venv/tally/bin/pip install --quiet tally-cli==0.45.0
