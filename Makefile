PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find native -type f)
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo horovod test lint test-unit test-merlin check-native

demo: .venv/ready
	$(BIN)/python examples/demo.py $(DATA)

test: lint test-unit

test-unit: horovod
	$(BIN)/pytest -q -n 2 --dist loadfile --ignore tests/merlin

# mypy needs the folders under the names by which they are imported.
lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/links/martlet && ln -sfn ../../../models ../../../embeddings build/links/martlet/
	MYPYPATH=build/links $(BIN)/mypy -p martlet.models -p martlet.embeddings

.venv/ready: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[test]"
	touch $@

# For several workers. The first build takes a few minutes, and is kept under ~/.cache/martlet.
horovod: .venv/ready
	tools/install_horovod.sh $(BIN)/python

# merlin-core needs Python 3.11, and the oldest versions that Martlet supports.
test-merlin: .venv-merlin/ready
	.venv-merlin/bin/python -c "import merlin.io"
	.venv-merlin/bin/pytest -q -n 2 tests/merlin tests/unit/schema tests/unit/data \
	  --deselect tests/unit/data/test_through_models.py

.venv-merlin/ready: pyproject.toml $(NATIVE)
	python3.11 -m venv .venv-merlin
	.venv-merlin/bin/pip install -q ".[merlin,test]"
	touch $@

# The table's own tests, under the address, undefined-behaviour and thread sanitizers.
check-native:
	mkdir -p build
	for sanitizers in address,undefined thread; do \
	  $(CXX) -std=c++17 -O1 -g -pthread -fopenmp-simd -fsanitize=$$sanitizers -fno-sanitize-recover=all -Inative \
	    tests/native/*.cc native/table/*.cc native/runtime/*.cc -o build/table_test && \
	  setarch -R build/table_test || exit 1; \
	done
