PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test test-gpu lint install

demo: install
	$(BIN)/crswin demo

# One thread a worker: two test processes with two threads each would fight over two cores.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# No test starts after 180 s or takes over 290 s, so this ends within eight minutes.
# CRSWIN_TEST_DEVICE=cpu rehearses it without a GPU.
test-gpu: install
	CRSWIN_TEST_DEVICE=$${CRSWIN_TEST_DEVICE:-cuda} OMP_NUM_THREADS=1 $(BIN)/pytest -m gpu tests/gpu \
		-n auto --maxprocesses 8 --dist worksteal --timeout 290 --session-timeout 180 $(PYTEST_OPTIONS)

# mypy sees the four top-level folders as sub-packages only where they are installed.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(VENV) && $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" -p crswin_nnunet

# A normal install, so that what is tested is what users get. setuptools would reuse deleted files from build/.
install: $(VENV)/.dependencies
	rm -rf build
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --force-reinstall .

$(VENV)/.dependencies: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet ".[dev]"
	touch $@
