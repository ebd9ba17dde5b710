# `make help` lists the targets and settings.

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules --no-print-directory

include make/flags.mk
include make/build.mk
include $(filter-out make/flags.mk make/build.mk,$(wildcard make/*.mk))
include $(wildcard fuzz/*.mk fuzz/*/*.mk)

.PHONY: clean
clean: ## remove the build folder
	rm -rf $(BUILD)
