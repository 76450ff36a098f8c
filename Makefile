PYTHON ?= python3
BIN := .venv/bin
TALLY := .venv/tally/bin/tally

.PHONY: demo test lint lint-containers benchmark benchmark-defenses fleet paper reprogramming matrix install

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
	$(BIN)/python experiments/throughput.py

benchmark-defenses: install
	$(BIN)/python -m benchmarks.defenses --out experiments/results/throughput/defenses.json $(BENCHMARK_ARGS)
	$(BIN)/python experiments/throughput.py

fleet: install
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python experiments/deployment.py

# Runs the studies in experiments/$(1), then the script that fills their page. Tuning studies sort first.
define studies
	for study in $(sort $(wildcard experiments/$(1)/*.toml)); do \
	    $(BIN)/gmlaas experiment $$study --out experiments/results/$$(basename $$study .toml) \
	        --cache out/cache $(EXPERIMENT_ARGS) || exit; \
	done
	$(BIN)/python experiments/$(2).py
endef

paper: install
	$(call studies,trident,paper)

reprogramming: install
	$(call studies,reprogramming,reprogramming_page)

matrix: install
	$(call studies,guard,matrix)

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

# In an environment of its own, so that it stays out of the lock file.
$(TALLY): | .venv/installed
	$(PYTHON) -m venv .venv/tally
	.venv/tally/bin/pip install --quiet tally-cli==0.45.0
