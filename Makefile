PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# glibc then reuses small blocks of memory, and does not ask the kernel for each anew.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
PYTEST := OMP_NUM_THREADS=1 $(KEEP_MEMORY) $(BIN)/python -m pytest -n 2

.PHONY: install demo quick test sweep lint docs gpu-check published-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[test]"
	touch $@

demo: install
	$(BIN)/swin-det demo

quick: install
	$(PYTEST) --dist loadfile -m "not slow and not sweep"

test: install
	$(PYTEST) --dist loadfile

sweep: install
	$(PYTEST) --dist worksteal -m sweep

# In an environment of your own: make gpu-check BIN=/path/to/its/bin
gpu-check:
	$(BIN)/python -m benchmarks.gpu_check

# It scores on data/coco. For other data or only some: ARGS="--data DIR 'hf://*'"
published-check: install
	$(BIN)/python -m benchmarks.published $(ARGS)

# -W: a broken link, or any other warning, fails the build.
docs: install
	rm -rf site
	$(BIN)/sphinx-build -W --keep-going --quiet --fresh-env -d build/doctrees docs site

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
