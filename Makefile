# Each target creates the environment it needs, except gpu-check. CONTRIBUTING.md lists them.
PYTHON ?= python3
UV := .venv-uv/bin/uv
BIN := .venv/bin
OLDEST_BIN := .venv-oldest/bin
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist loadgroup

# uv compiles no bytecode, so without this each test process would recompile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint hooks docs docs-check install-check benchmarks gpu-check
.PHONY: constraints kernel-costs

demo: .venv/installed
	$(BIN)/mlkernels compare

test test-oldest: export OMP_NUM_THREADS = 1

# A process either interprets Triton kernels or compiles them, hence the two runs.
test: .venv/installed
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)
	TRITON_INTERPRET=0 $(BIN)/python $(PYTEST) $(PYTEST_ARGS) -m compiles \
		tests/ops tests/layers tests/harness tests/integration/test_jit.py

# A smoke test of the uninstalled source on Python 3.12, torch 2.11 and Triton 3.6.
test-oldest: .venv-oldest/installed
	$(OLDEST_BIN)/python $(PYTEST) tests/test_import_rules.py tests/harness tests/ops/test_launch.py \
		tests/ops/test_values.py::test_every_tuning_candidate_is_accurate \
		tests/integration/test_stored.py -k "not cuda"
	TRITON_INTERPRET=0 $(OLDEST_BIN)/python $(PYTEST) -m compiles tests/harness \
		tests/ops/test_launch.py tests/ops/test_compilation.py::test_smallest_sizes_compile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cpp' '*.cu' '*.cuh' '*.h')
	$(BIN)/mypy

hooks: .venv/installed
	$(BIN)/pre-commit install

# Zensical's strict mode ignores griffe's warnings about docstrings, hence the grep.
docs: .venv/installed
	rm -rf build/docs && mkdir -p build/docs && cp -r docs examples *.md LICENSE build/docs
	$(BIN)/zensical build --clean > build/docs.log 2>&1 || { cat build/docs.log; exit 1; }
	! grep griffe: build/docs.log

docs-check: .venv/installed
	$(BIN)/python -m devtools.docs_check $(PAGES)

install-check: $(UV)
	devtools/install_check.sh $(UV)

benchmarks: .venv/installed
	$(BIN)/python -m pytest benchmarks/

kernel-costs: .venv/installed
	$(BIN)/python -m devtools.kernel_costs

gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m devtools.gpu_check \
		$(if $(WHEELS),--wheels $(WHEELS)) $(if $(STAGES),--stages $(STAGES)) \
		$(if $(REPORTS),--output-directory $(REPORTS)) $(if $(TIMEOUT),--timeout $(TIMEOUT))

# Pins the latest release of every dependency.
constraints: $(UV)
	$(UV) pip compile -q --upgrade --all-extras --no-header --no-annotate --python-version 3.14 \
		pyproject.toml -o constraints/latest.txt

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

.venv/installed: pyproject.toml constraints/latest.txt | $(UV)
	$(UV) venv -q --allow-existing .venv
	$(UV) pip install -q --python .venv -c constraints/latest.txt -e ".[dev]"
	touch $@

# PYENV_VERSION enables pyenv's python3.12 shim, which .python-version would hide.
.venv-oldest/installed: pyproject.toml constraints/oldest.txt | $(UV)
	PYENV_VERSION=3.12 $(UV) venv -q --allow-existing --no-project --python 3.12 .venv-oldest
	$(UV) pip install -q --python .venv-oldest -c constraints/oldest.txt \
		-r pyproject.toml --extra test transformers
	touch $@
