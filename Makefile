PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))
# The environments of the slow suites, which take several GB each.
ENVS ?= .venvs

.PHONY: setup demo docs lint quick test test-slow floors test-floors test-skinny test-cluster test-container
.PHONY: pytest soak clients bench bench-page gpu-check

# Tests use half of the installed modules, and each is compiled when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

setup: $(READY)
	@# As pip would, but on every core. Like pip, it passes over files that do not compile.
	$(BIN)/python -m compileall -qq -j0 -x '/tests?/' .venv/lib || true

$(READY): pyproject.toml constraints.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

# mkdocstrings formats signatures with the ruff that it finds on the PATH.
docs: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror flavor/mlflow_stoker/backends/cpu/csrc/* tests/support/*.c
	$(BIN)/mypy
	$(BIN)/lint-imports

QUICK_TESTS := tests/engine tests/planning tests/runners/test_sampler.py \
	tests/backends/test_operators.py tests/tasks/test_new_task.py tests/api/test_model_object.py

# Workers take whole files, in the order that tests/conftest.py gives them.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder
# For two cores. Many tests wait for a server or a deadline, and the third worker uses that time.
WORKERS ?= 3

quick: $(READY)
	$(PYTEST) --numprocesses 2 $(QUICK_TESTS) $(ARGS)

# Lint runs beside the tests. Both run to their end, and a failure of either is a failure.
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

# Or every worker would compile the same modules at the same time. They report what fails here.
.venv/.imported: $(READY)
	-$(BIN)/pytest --collect-only >/dev/null
	touch $@

pytest: .venv/.imported
	$(PYTEST) --numprocesses $(WORKERS) $(ARGS)

test-slow: $(READY)
	$(PYTEST) --numprocesses 2 -m slow $(ARGS)

# What a platform's old libraries would break: packaging, pyfunc, serving and each extra.
FLOOR_TESTS ?= $(patsubst %,tests/%.py,flavor/test_save flavor/test_registry \
	flavor/test_stored_formats flavor/test_mlflow_compat flavor/test_stock_server \
	deploy/test_databricks api/test_cases api/test_model_object protocols/test_openai \
	server/test_operation batch/test_spark batch/test_ray batch/test_workbooks \
	resolve/test_lora_merge loader/test_prequantized generation/test_grammars \
	preprocess/test_image_files preprocess/test_audio_files api/test_tracing \
	evaluation/test_evaluate)
ALONE := env -u PYTHONPATH OMP_NUM_THREADS=1
AT_FLOORS := install --quiet --no-compile --constraint $(ENVS)/floors.txt
EVERY_EXTRA = .[$(shell $(PYTHON) tests/platforms/floors.py extras)]

# The lowest version of each dependency that pyproject.toml allows. The server of that MLflow
# needs a Starlette before 1.0, and later OpenAI clients need a later pydantic. Neither says so.
floors:
	$(PYTHON) -m venv $(ENVS)/floors
	$(PYTHON) tests/platforms/floors.py > $(ENVS)/floors.txt
	$(ALONE) $(ENVS)/floors/bin/pip $(AT_FLOORS) "$(EVERY_EXTRA)" mlflow 'starlette<1' \
		anthropic compressed-tensors hypothesis 'openai<2.16' openpyxl pytest pytest-timeout \
		sentence-transformers soundfile

test-floors: test-skinny
	$(ALONE) $(ENVS)/floors/bin/pytest $(FLOOR_TESTS) $(ARGS)

# The same versions with mlflow-skinny alone. The tracking server runs from the first environment.
test-skinny: floors
	$(PYTHON) -m venv $(ENVS)/skinny
	$(ALONE) $(ENVS)/skinny/bin/pip $(AT_FLOORS) .
	$(ALONE) SKINNY_ENV=$(abspath $(ENVS))/skinny $(ENVS)/floors/bin/pytest tests/platforms/skinny.py

# Spark's master and workers have no switch for their web pages, so they get a network to themselves.
test-cluster: $(READY)
	OMP_NUM_THREADS=1 unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest tests/platforms/cluster.py'

test-container: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/platforms/container.py

soak: $(READY)
	OMP_NUM_THREADS=1 MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_PROGRESS_BARS=1 \
		MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR=false $(BIN)/python -m tests.soak $(ARGS)

# The clients have an environment of their own. lm-eval borrows torch and transformers from ours.
$(ENVS)/clients/.installed: tests/clients/requirements.txt $(READY)
	$(PYTHON) -m venv $(ENVS)/clients
	$(ENVS)/clients/bin/pip install --quiet --requirement tests/clients/requirements.txt
	$(BIN)/python -c "$(SITE_PACKAGES)" > "$$($(ENVS)/clients/bin/python -c "$(SITE_PACKAGES)")/stoker.pth"
	touch $@

clients: $(ENVS)/clients/.installed
	$(BIN)/python -m tests.clients $(ENVS)/clients/bin/python $(ARGS)

bench: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	@# NNCF asks for it, and works without it.
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks $(ARGS)

bench-page: $(READY)
	$(BIN)/python -m benchmarks.publish $(ARGS)

IN_PARALLEL = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses logical --maxprocesses 14)

# Installs nothing and needs neither MLflow nor a network: it uses what $(PYTHON) already has.
gpu-check:
	$(PYTHON) -c "import torch; raise SystemExit(0 if torch.cuda.is_available() else 'No CUDA GPU.')"
	@# Both run to their end, and a failure of either is a failure.
	export PYTHONPATH=flavor:$$PYTHONPATH OMP_NUM_THREADS=2; \
	$(PYTHON) -m pytest tests/gpu $(IN_PARALLEL); tests=$$?; \
	$(PYTHON) -m benchmarks.gpu $(ARGS) && exit $$tests
