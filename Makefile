PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
WORKERS ?= 2
# Each worker takes a run of neighbouring files, which share fixtures. One that finishes takes half of another's rest.
PYTEST := $(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal
DEMO := $(BIN)/ductile train examples/speeches.yaml output=runs/demo

.PHONY: install demo test test-slow soak launches lint benchmarks gpu gpu-wheels

install: .venv/installed

# torch goes first and pinned, so that nothing else pulls in another build of it.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	rm -rf runs/demo
	$(DEMO) --ranks 2 --stop-after-microbatches 35
	$(BIN)/ductile inspect runs/demo
	$(DEMO) --ranks 3
	$(BIN)/ductile export runs/demo runs/demo/export
	$(BIN)/python examples/compare_loss.py HuggingFaceTB/SmolLM2-135M runs/demo/export examples/data/speeches-eval.jsonl

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

soak: install
	$(BIN)/python -m tests.soak

launches: install
	@$(BIN)/python -m tests.gpu.launches

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python -m benchmarks

# These two use the host's own Python and install nothing, so that `gpu` works on an offline GPU host.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(if $(HOST_PYTHON),--python $(HOST_PYTHON)) $(WHEELS)

gpu:
	@$(PYTHON) -m benchmarks.gpu $(PARTS) $(if $(OUT),--out "$(OUT)") $(if $(MINUTES),--minutes $(MINUTES)) \
		$(if $(RANKS),--ranks $(RANKS)) $(if $(PEERS),--peers $(PEERS)) $(if $(filter-out 0,$(REHEARSE)),--rehearse) \
		$(if $(RUN),--run $(RUN))
