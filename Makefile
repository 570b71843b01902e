# Each target sets up .venv with what it needs. `make demo` runs the first tutorial, `make test` the tests.

PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
HOSTED := $(DEEPSEEK_API_KEY)$(OPENAI_API_KEY)$(ANTHROPIC_API_KEY)

# Or each process that a test starts would compile Snaffle anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs
.PRECIOUS: .venv/.with-%

demo: $(if $(HOSTED),.venv/.with-nothing,.venv/.with-local)
	$(BIN)/snaffle run --profile minimal --patch examples/greet/patch.yml "Use the greet tool to greet Ada."

test: .venv/.with-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.with-docs
	$(BIN)/python docs/build_site.py
	$(BIN)/zensical build --strict --config-file build/manual/mkdocs.yml
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/manual/site"

.venv/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(if $(filter nothing,$*),,[$*])"
	@touch $@

$(BIN)/pip:
	$(if $(PYTHON),,$(error Snaffle needs Python 3.11 or later. Name one with PYTHON=/path/to/python))
	$(PYTHON) -m venv .venv
