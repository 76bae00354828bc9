# Each target creates the environment first. ARGS goes to the command: make validate ARGS="--suite full".
VENV ?= .venv
STACK ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
STACK := $(STACK)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(STACK)

# Every worker holds a framework, and on a GPU a context too, so more of them only use up memory.
TEST_ENV := OMP_NUM_THREADS=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
# As the parity suites' conftest.py does, which is too late here: other tests have started JAX by then.
TEST_ENV += $(if $(findstring full,$(ARGS)),XLA_PYTHON_CLIENT_ALLOCATOR=$(or $(XLA_PYTHON_CLIENT_ALLOCATOR),platform))
WORKERS := -n auto --maxprocesses 8 --dist worksteal

.PHONY: validate doctor dropin image nightly lock test lint format install

validate: install
	@$(BIN)/tek validate $(ARGS)

doctor: install
	@$(BIN)/tek doctor $(ARGS)

# Makes `import transformer_engine` give tek. Nothing else installs it: see docs/drop-in.md.
dropin: install
	@$(BIN)/python -c "from tek.dropin.installation import refuse_beside_nvidias; refuse_beside_nvidias()"
	$(BIN)/python -m pip install --no-deps ./te/dropin
	@$(BIN)/python -c "from tek.dropin.installation import require_ours; require_ours()"

# Building needs no framework, so it has a small environment of its own unless the full one is there.
TOOLS := $(if $(wildcard $(VENV)/installed-*),$(VENV),$(VENV)-tools)
TOOLS_READY := $(if $(wildcard $(VENV)/installed-*),install,$(VENV)-tools/installed)

image: $(TOOLS_READY)
	@$(TOOLS)/bin/tek image build $(addprefix --release=,$(RELEASE)) $(addprefix --flavour=,$(FLAVOUR)) \
		$(addprefix --base=,$(BASE_IMAGE)) $(ARGS)

lock: $(TOOLS_READY)
	@$(TOOLS)/bin/tek release lock $(ARGS)

nightly: install
	@$(BIN)/tek nightly $(ARGS)

test: install
	$(TEST_ENV) $(BIN)/pytest $(WORKERS) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard requirements/$(STACK).txt)
	sh ci/make-venv $(STACK) $(VENV)
	$(BIN)/python -m pip install -r requirements/$(STACK).txt -e ".[pytorch,jax,dev]"
	@rm -f $(VENV)/installed-*
	@touch $@

$(VENV)-tools/installed: pyproject.toml
	sh ci/make-venv cpu $(@D)
	$(@D)/bin/python -m pip install -e ".[images]"
	@touch $@
