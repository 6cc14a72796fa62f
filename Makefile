PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRAINERS := $(VENV)/trainers
SERVERS := $(VENV)/servers
export PATH := $(abspath $(BIN)):$(PATH):$(abspath $(SERVERS))/bin:$(abspath $(SERVERS))/node_modules/.bin

.PHONY: demo test lint integration servers trainers campaigns simulate guest fuzz benchmarks schemas transcripts clean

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

integration: $(VENV)/integration.installed servers
	$(BIN)/pytest -m "integration and not campaign" -n 2 -rs $(TESTS)

trainers: $(TRAINERS)/installed
	$(TRAINERS)/bin/python -m pytest -m trainers -n 2 -rs $(TESTS)

campaigns: $(VENV)/integration.installed $(VENV)/orbax/installed servers
	$(BIN)/pytest -m campaign -n 2 -rsP $(TESTS)

simulate: $(VENV)/test.installed
	PYTHONPATH=tests $(BIN)/python -m simulation $(HISTORIES) $(if $(MINUTES),--minutes $(MINUTES)) $(FLAGS)

guest: $(VENV)/test.installed
	VENV=$(VENV) tests/guest/run.sh $(TESTS)

fuzz: $(VENV)/test.installed
	$(BIN)/pip install -q atheris==3.0.0
	for parser in pickle zip legacy dcp safetensors containers events wandb commits; do $(BIN)/python tests/fuzz.py $$parser -max_total_time=600 || exit 1; done

benchmarks: $(TRAINERS)/installed $(VENV)/peers/installed servers
	$(BIN)/python -m compileall -q ckptd
	$(BIN)/python -m benchmarks $(ONLY)

schemas: $(VENV)/demo.installed
	$(BIN)/python tests/support/schemas.py

transcripts: $(VENV)/demo.installed
	$(BIN)/python tests/support/transcripts.py

clean:
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# timm goes in without its torchvision, which would replace the pinned torch. Its saver needs none.
$(VENV)/%.installed: $(wildcard requirements/*.txt) pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e . -r requirements/$*.txt
	$(if $(filter test integration,$*),$(BIN)/pip install -q --no-deps timm==1.0.32)
	touch $@

# The stores that the mirror is tested against. Without micromamba or npm, their tests are skipped.
servers: | $(VENV)/pyvenv.cfg
	test -x $(SERVERS)/bin/minio || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p $(abspath $(SERVERS)) -c conda-forge minio-server garage rclone s5cmd
	test -x $(SERVERS)/node_modules/.bin/azurite-blob || ! command -v npm >/dev/null || \
		npm install --silent --no-audit --no-fund --prefix $(SERVERS) azurite@3.35.0

$(VENV)/peers/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q pt-safe-loader==0.1.4 sft-cli==0.2.2
	touch $@

# JAX is large and pins NumPy, so it gets an environment of its own.
$(VENV)/orbax/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q orbax-checkpoint==0.12.13
	touch $@

# This environment sees the packages of the main one, and adds the trainers' own. What would break another
# trainer goes into a folder that only one script has on its path; see tests/support/libraries.py.
$(TRAINERS)/installed: APART = $(@D)/bin/pip install -q --no-deps -c requirements/trainers-apart.txt --target
$(TRAINERS)/installed: $(VENV)/integration.installed
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python -c 'import site; print(*site.getsitepackages(), "$(CURDIR)", sep="\n")' \
		> $$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth
	$(@D)/bin/pip install -q --no-deps -r requirements/trainers.txt
	$(APART) $(@D)/nemo lightning
	$(APART) $(@D)/vision torchvision
	$(APART) $(@D)/megatron triton
	$(APART) $(@D)/megatron megatron-core --only-binary :all: --ignore-requires-python \
		--python-version 3.12 --platform manylinux_2_28_$$(uname -m)
	READTHEDOCS=1 $(APART) $(@D)/fairseq --no-build-isolation fairseq hydra-core omegaconf antlr4-python3-runtime
	touch $@
