# Formatters and linters. FILES narrows them to some files.

FILES ?= $(shell find .ci checkpoint cli common coverage cpu examples fuzz golden gpu judge kernels \
                      python scripts tests -type f 2>/dev/null | sort)
C_FILES = $(filter %.c %.h %.cu %.cuh,$(FILES))
PYTHON_FILES = $(filter %.py,$(FILES))
TYPED_FILES = $(filter-out tests/%,$(PYTHON_FILES))
SHELL_FILES = $(filter %.sh .ci/run,$(FILES))
# Without the toolkit's headers, only absent.c of gpu/ can be parsed.
TIDY_FILES = $(filter %.c,$(if $(filter 1,$(CUDA)),$(FILES),$(filter-out gpu/%,$(FILES)) \
                                                            $(filter gpu/absent.c,$(FILES))))
LINT_VENV ?= $(BUILD)/lint-venv
# How far the analyzer follows each function's paths. Its own 225000 is too slow for CI.
TIDY_NODES ?= 8000

.PHONY: lint format lint-format lint-tidy lint-python lint-shell
lint: ## clang-format, clang-tidy, ruff, mypy, shellcheck
	@scripts/setup/packages.sh lint
	@$(MAKE) $(JOBS) lint-format lint-shell lint-python lint-tidy

format: $(if $(PYTHON_FILES),$(LINT_VENV)/ready) ## rewrite the sources in the project's format
	$(if $(C_FILES),@clang-format -i $(C_FILES))
	$(if $(PYTHON_FILES),@$(LINT_VENV)/bin/ruff format -q $(PYTHON_FILES))

lint-format:
	$(if $(C_FILES),@clang-format --dry-run -Werror $(C_FILES))

lint-shell:
	$(if $(SHELL_FILES),@shellcheck $(SHELL_FILES))

lint-python: $(if $(PYTHON_FILES),$(LINT_VENV)/ready)
ifneq ($(PYTHON_FILES),)
	@$(LINT_VENV)/bin/ruff check -q $(PYTHON_FILES)
	@$(LINT_VENV)/bin/ruff format -q --diff $(PYTHON_FILES)
	$(if $(TYPED_FILES),@$(LINT_VENV)/bin/mypy --no-error-summary $(TYPED_FILES))
endif

$(LINT_VENV)/ready: scripts/setup/lint-requirements.txt
	python3 -m venv $(LINT_VENV)
	$(LINT_VENV)/bin/pip install -q --disable-pip-version-check -r $<
	@touch $@

lint-tidy: $(TIDY_FILES:%=$(BUILD)/tidy/%.clean)

# Examples include the header as it is installed.
$(BUILD)/tidy/examples/%.clean: private MOE4_CPPFLAGS += -Icommon

# Without carets, clang does not count aloud the warnings that it hid in system headers.
$(BUILD)/tidy/%.clean: % .clang-tidy tests/.clang-tidy
	@mkdir -p $(@D)
	@$(CC) $(MOE4_CPPFLAGS) -MM -MP -MT $@ -MF $@.d $<
	$(call say,TIDY,$<) clang-tidy --quiet $< -- $(MOE4_CPPFLAGS) $(C_NUMERICS) -fopenmp-simd \
	    -fno-caret-diagnostics -Xclang -analyzer-config -Xclang max-nodes=$(TIDY_NODES)
	@touch $@

-include $(wildcard $(TIDY_FILES:%=$(BUILD)/tidy/%.clean.d))
