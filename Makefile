PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu soak lowest

demo: .venv/service.installed
	$(BIN)/uapforge demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu: .venv/dev.installed
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest tests/core/runtime/test_gpu.py tests/faults/test_faults.py::test_a_worker_finds_its_gpu_and_resumes_a_job_there
	$(BIN)/python -m benchmarks.gpu $(ARGS)

soak: .venv/dev.installed
	$(BIN)/python -m tests.faults.soak $(ARGS)

lowest: .venv/dev.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --python .venv/lowest --resolution lowest-direct --compile-bytecode --editable ".[dev]"
	.venv/lowest/bin/pytest -n 2

.venv/%.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
