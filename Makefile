PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: setup demo lint test soak bench gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# As pip would, but on every core. Like pip, it passes over files that do not compile.
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/' .venv/lib || true
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

soak: $(READY)
	OMP_NUM_THREADS=1 MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_PROGRESS_BARS=1 \
		MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR=false $(BIN)/python -m tests.soak $(ARGS)

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing and needs neither MLflow nor a network: it uses what $(PYTHON) already has.
gpu-check:
	$(PYTHON) -c "import torch; raise SystemExit(0 if torch.cuda.is_available() else 'No CUDA GPU.')"
	PYTHONPATH=flavor:$$PYTHONPATH $(PYTHON) -m pytest tests/gpu
	PYTHONPATH=flavor:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu
