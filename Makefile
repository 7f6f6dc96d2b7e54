PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEER := build/steering-vectors/.ready
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: run ui test lint bench reproduce cluster-test

run: $(READY)
	$(BIN)/trimtab run $(STUDY)

ui: $(READY)
	$(BIN)/trimtab ui

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# mypy and import-linter cannot follow an editable install's mapped folders, so they get the package as it is installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint && cp -R src/trimtab build/lint/
	cp -R assets data_contracts pipelines resources studies build/lint/trimtab/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache trimtab ../../benchmarks
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

bench: $(READY) $(PEER)
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/probing.py
	$(BIN)/python benchmarks/search.py

reproduce: $(READY) $(PEER)
	$(INSTALL) '.[dev,reproduce]'
	$(BIN)/pytest -m reproduce -s

# Needs postgres, redis-server and SeaweedFS's weed on the PATH.
cluster-test: $(READY)
	$(INSTALL) '.[dev,cluster]'
	$(BIN)/pytest -m cluster -s

# steering-vectors needs an older transformers, so it has an environment of its own.
$(PEER):
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $$(grep '^torch==' constraints.txt) steering-vectors==0.12.2
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@
