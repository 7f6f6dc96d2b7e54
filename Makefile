PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: setup run ui test lint docs bench bench-gpu reproduce cluster-test

setup: $(READY)

run: $(READY)
	$(BIN)/trimtab run $(STUDY)

ui: $(READY)
	$(BIN)/trimtab ui

# Tests write and sync many small files, which is quicker in memory. A failed run's files are kept.
IN_MEMORY = $(shell df -Pk /dev/shm 2>/dev/null | awk 'NR == 2 && $$4 > 4000000 { print "-p /dev/shm" }')

# Tests start many processes. Where Python may not write bytecode, each would compile the package anew.
test: $(READY)
	$(BIN)/python -m compileall -q src assets data_contracts pipelines resources
	scratch=$$(mktemp -d $(IN_MEMORY)) && \
	TMPDIR=$$scratch $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder && rm -rf $$scratch

# mypy and import-linter cannot follow an editable install's mapped folders, so they get the package as it is installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint && cp -R src/trimtab build/lint/
	cp -R assets data_contracts pipelines resources studies build/lint/trimtab/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache trimtab ../../benchmarks ../../examples
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

docs: $(READY)
	$(BIN)/trimtab schema > docs/study.schema.json
	$(BIN)/trimtab schema --page > docs/reference.md
	$(BIN)/python -c "from trimtab.report.glossary import glossary_page; print(glossary_page(), end='')" > docs/glossary.md

bench: $(READY) build/steering_vectors/.ready build/heretic/.ready
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/probing.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/earlier_release.py

bench-gpu: $(READY)
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py

reproduce: $(READY) build/steering_vectors/.ready build/sae_lens/.ready
	$(INSTALL) '.[dev,reproduce]'
	$(BIN)/pytest -m reproduce -s

# Needs postgres, redis-server and SeaweedFS's weed on the PATH.
cluster-test: $(READY)
	$(INSTALL) '.[dev,cluster]'
	$(BIN)/pytest -m cluster -s

# The tools that trimtab is compared with need other versions of its libraries.
PEER_steering_vectors := steering-vectors==0.12.2
PEER_sae_lens := sae-lens==6.61.5
PEER_heretic := heretic-llm==1.4.0
build/%/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $$(grep '^torch==' constraints.txt) $(PEER_$*)
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[dev]'
	touch $@
