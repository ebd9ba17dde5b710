define SETTINGS

Settings:
  BUILD=dir     where to build (default: build)
  CC=clang      the C compiler; CFLAGS, LDFLAGS and NVCCFLAGS work as usual
  CUDA=0        build the CPU device alone, as happens without nvcc
  CUDA_ARCHS=89 the GPUs to build the portable kernels for (default: 80 89 90 100 120)
  NO_INSTALL=1  only print the command that installs missing packages
  REQUIRE_GPU=1 fail where a missing GPU would skip
  V=1           print each command
  WERROR=       let warnings pass
endef

.PHONY: help
help: export SETTINGS := $(SETTINGS)
help: ## list the targets
	@echo 'Targets:'
	@sed -n 's/^\([a-z-]*\):.*## /\1 /p' $(MAKEFILE_LIST) | \
	    while read -r target text; do printf '  %-15s %s\n' "$$target" "$$text"; done
	@echo "$$SETTINGS"
