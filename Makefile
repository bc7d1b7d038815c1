PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

KERNELS := jaxens/trees/kernels
SOURCES := $(sort $(wildcard $(KERNELS)/*.cc $(KERNELS)/*.h))
LIBRARY := $(KERNELS)/jaxens_kernels.so
OBJECTS := build/kernels
# CMakeLists.txt has the same. With no fused multiply-adds, every instruction set rounds alike.
KERNEL_FLAGS := -std=c++17 -O3 -DNDEBUG -ffp-contract=off -fno-math-errno -fno-trapping-math \
	-fPIC -pthread -fvisibility=hidden -fvisibility-inlines-hidden -Wall -Wextra
XLA_HEADERS = -isystem "$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__path__[0])')/include"
# With no compiler, everything runs in pure JAX.
KERNELS_IF_POSSIBLE := $(if $(shell command -v $(firstword $(CXX))),kernels)

.PHONY: demo test test-slow lint bench kernels always

demo: $(VENV)/has-examples $(KERNELS_IF_POSSIBLE)
	$(BIN)/python examples/quickstart.py

test: $(VENV)/has-test $(KERNELS_IF_POSSIBLE)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test $(KERNELS_IF_POSSIBLE)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench kernels
	$(BIN)/python benchmarks/speed.py $(ARGS)

kernels: | $(BIN)/python
	@$(BIN)/python -c 'import jaxlib' 2>/dev/null || $(MAKE) --no-print-directory $(VENV)/has-examples
	@$(MAKE) --no-print-directory --silent -j2 $(LIBRARY)

# Renamed into place, since a running process may have the old file mapped.
$(LIBRARY): $(patsubst $(KERNELS)/%.cc,$(OBJECTS)/%.o,$(filter %.cc,$(SOURCES)))
	$(CXX) -shared $(KERNEL_FLAGS) $(CXXFLAGS) $^ -o $(OBJECTS)/linked
	mv $(OBJECTS)/linked $@

$(OBJECTS)/%.o: $(KERNELS)/%.cc $(OBJECTS)/flags
	@echo "compiling $<"
	$(CXX) $(KERNEL_FLAGS) $(CXXFLAGS) $(XLA_HEADERS) $(DEFINES) -MD -MP -c $< -o $@

$(OBJECTS)/library.o: $(OBJECTS)/digest
$(OBJECTS)/library.o: DEFINES = -DJAXENS_SOURCE_DIGEST=\"$$(cat $(OBJECTS)/digest)\"

# Writes a command's output to the target, but leaves the target's date alone if that changes nothing.
record = mkdir -p $(@D) && $(1) >$@.new && { cmp -s $@.new $@ && rm $@.new || mv $@.new $@; }
DIGEST := import hashlib, sys; digest = lambda data: hashlib.sha256(data).hexdigest(); \
	print(digest("".join(digest(open(path, "rb").read()) for path in sys.argv[1:]).encode()))

$(OBJECTS)/digest: always
	$(call record,$(BIN)/python -c '$(DIGEST)' $(SOURCES))

$(OBJECTS)/flags: always
	$(call record,echo $(CXX) $(KERNEL_FLAGS) $(CXXFLAGS))

-include $(wildcard $(OBJECTS)/*.d)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra of that name.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	JAXENS_BUILT_BY_MAKE=1 $(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
