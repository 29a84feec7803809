PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
LOWEST := .venv/lowest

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
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct pyproject.toml \
		--extra service --extra onnx --extra huggingface --extra s3 --output-file $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/versions.txt --compile-bytecode --editable ".[dev]"
	$(LOWEST)/bin/pytest -n 2 $(ARGS)

.venv/%.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
