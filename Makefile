PYTHON ?= python3
BIN := .venv/bin
# Wheels only, so that a missing wheel is an immediate error and never starts a compiler.
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt
REQUIRE_PYTHON := 'import sys; sys.version_info >= (3, 15) or sys.exit("groupfit requires Python 3.15 or later; %s is %s. Run make PYTHON=python3.15, after removing any old .venv." % (sys.executable, sys.version.split()[0]))'

.PHONY: demo quick test lint benchmarks

demo: .venv/with-report
	$(BIN)/groupfit run configs/gapminder.toml
	@echo
	$(BIN)/groupfit query out "SELECT country, n, intercept, slope, sse, r2 FROM life_expectancy.fits ORDER BY slope DESC LIMIT 5"
	@echo
	$(BIN)/groupfit report out/life_expectancy --out out/life_expectancy.html

quick: .venv/with-test
	$(BIN)/pytest -q -n auto tests/against_r tests/formula tests/linalg tests/aggregation/test_merge.py \
		$(addprefix tests/estimation/test_,degenerate_fits.py glm.py hypotheses_and_instruments.py)

test: .venv/with-test
	$(BIN)/pytest -q -n auto --dist worksteal

lint: .venv/with-test .venv/with-lint .venv/with-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=pipeline $(BIN)/lint-imports --no-cache

benchmarks: .venv/with-benchmarks
	$(BIN)/python benchmarks/all_peers.py
	$(BIN)/python benchmarks/option_overhead.py
	$(BIN)/python benchmarks/rolling_errors.py
	$(BIN)/python benchmarks/totals.py
	$(BIN)/python benchmarks/many_datasets.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/digits.py
	$(BIN)/python benchmarks/calibration.py

$(BIN)/python:
	@$(PYTHON) -c $(REQUIRE_PYTHON)
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/python
	@$(BIN)/python -c $(REQUIRE_PYTHON)
	$(INSTALL) --editable ".[$*]"
	@touch $@

# scipy-stubs caps optype at a release that would downgrade numpy, so its dependencies come from the lint extra.
.venv/with-stubs: .venv/with-lint
	$(INSTALL) --no-deps scipy-stubs
	@touch $@
