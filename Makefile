# `make help` lists the targets and settings.

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
MAKEFLAGS += --no-builtin-rules --no-print-directory

include make/flags.mk
include make/build.mk
include $(filter-out make/flags.mk make/build.mk,$(wildcard make/*.mk))
include $(wildcard fuzz/*.mk fuzz/*/*.mk)

PREFIX ?= /usr/local

.PHONY: install clean
install: $(BUILD)/moe4 $(BUILD)/libmoe4.so ## copy the command, libraries and header under PREFIX
	install -D -t '$(DESTDIR)$(PREFIX)/bin' $(BUILD)/moe4
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib' $(BUILD)/libmoe4.a $(BUILD)/libmoe4.so
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/include' common/moe4.h

clean: ## remove the build folder
	rm -rf $(BUILD)
