PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n 2 --dist loadfile
BIN := $(VENV)/bin

.PHONY: demo test sweep sweep-coreai lint docs wheel-check bench

# Each stamp stands for an install, and is redone when the dependencies change.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[coreml]"
	touch $@

# unxt, quaxed and quax-blocks are tested on our quax, so they must not bring their own.
$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps "unxt<2" quaxed quax-blocks
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Every case of the export sweep, and hundreds of generated programs. It takes about 20 minutes.
sweep: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m export.sweep
	PYTHONPATH=tests $(BIN)/python -m export.generated

# The same on Core AI's runtime, which the tests install on Python 3.11.
sweep-coreai: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m export.sweep --target coreai
	PYTHONPATH=tests $(BIN)/python -m export.generated --target coreai
	PYTHONPATH=tests $(BIN)/python tests/coreai/test_control_flow.py 100

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

wheel-check: $(VENV)/.dev
	$(BIN)/python tests/check_install.py

# The peers include the published axnt and quax, so they get an environment of their own.
$(VENV)-peers/.peers: $(VENV)/.dev
	$(BIN)/pip install --quiet matplotlib
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$($(BIN)/pip freeze | grep -i '^jax[=l_-]') \
		axnt quax flax dm-haiku ninjax equinox \
		$$($(BIN)/pip freeze | grep -iE '^(unxt|quaxed|quax.blocks)==')
	touch $@

# PyTorch stays out of the other environments. Both of Apple's converters need Python 3.11 here.
$(VENV)-torch/.torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 "coremltools>=9.0,<10" coreai-torch==0.4.3 \
		huggingface-hub safetensors
	touch $@

bench: $(VENV)-peers/.peers $(VENV)-torch/.torch
	$(BIN)/python benchmarks/run.py --peers $(VENV)-peers/bin/python --plot docs/step_time.png
	$(BIN)/python benchmarks/exporting.py --peers $(VENV)-torch/bin/python
	$(BIN)/python benchmarks/coreai_export.py --peers $(VENV)-torch/bin/python
	$(BIN)/python benchmarks/language_model.py
