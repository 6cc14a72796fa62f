PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint integration campaigns fuzz benchmarks schemas clean

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m compileall -q ckptd
	$(BIN)/pytest -n auto --maxprocesses 4 $(TESTS)

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

integration: $(VENV)/integration.installed
	$(BIN)/pytest -m "integration and not campaign" -n 2 -rs $(TESTS)

campaigns: $(VENV)/integration.installed $(VENV)/orbax/installed
	$(BIN)/pytest -m campaign -n 2 -rsP $(TESTS)

fuzz: $(VENV)/test.installed
	$(BIN)/pip install -q atheris==3.0.0
	for parser in pickle zip legacy dcp safetensors; do $(BIN)/python tests/fuzz.py $$parser -max_total_time=600 || exit 1; done

benchmarks: $(VENV)/demo.installed
	$(BIN)/python -m compileall -q ckptd
	$(BIN)/python -m benchmarks $(ONLY)

schemas: $(VENV)/demo.installed
	$(BIN)/python tests/support/schemas.py

clean:
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# timm goes in without its torchvision, which would replace the pinned torch. Its saver needs none.
$(VENV)/%.installed: $(wildcard requirements/*.txt) pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e . -r requirements/$*.txt
	$(if $(filter test integration,$*),$(BIN)/pip install -q --no-deps timm==1.0.32)
	touch $@

# JAX is large and pins NumPy, so it gets an environment of its own.
$(VENV)/orbax/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q orbax-checkpoint==0.12.13
	touch $@
