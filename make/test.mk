# The main job, the tests, and the builds that look for more in them.

TINY := tests/data/granite

# $(call other_build,FOLDER) builds the CPU device alone, beside the main build.
other_build = $(MAKE) $(JOBS) BUILD=$(BUILD)/$(1) CUDA=0

.PHONY: run test test-goldens sanitize coverage
run: ## verify moe4, then compute a layer of a small real checkpoint
	@tools/setup/packages.sh build
	@$(MAKE) $(JOBS) $(BUILD)/moe4
	$(BUILD)/moe4 verify
	$(BUILD)/moe4 run $(TINY)/checkpoint --layer 12 --input $(TINY)/input.safetensors \
	    --output $(BUILD)/output.safetensors

test: ## run the tests (TESTS=pattern for some), and the goldens under gcc and clang
	@tools/setup/packages.sh test
	@$(MAKE) $(JOBS) all
ifeq ($(TESTS),)
	@$(MAKE) test-goldens
	@tools/gate/stamp.sh '$(GPU_DIGEST)' || true
endif
	$(BUILD)/moe4-tests $(foreach pattern,$(TESTS),$(call quote,$(pattern)))

test-goldens:
	@+for compiler in gcc clang; do \
	    $(call other_build,cpu-$$compiler) CC=$$compiler $(BUILD)/cpu-$$compiler/moe4 || exit; \
	    for threads in 1 2; do \
	        echo "Goldens, built with $$compiler, with --threads $$threads:"; \
	        MOE4_ROOT=. $(BUILD)/cpu-$$compiler/moe4 golden check --device cpu \
	            --threads $$threads || exit; \
	    done; \
	done

# Without warnings, since sanitizers make gcc give false ones.
sanitize: ## run the tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@+$(call other_build,sanitize) CC=gcc programs \
	    CFLAGS='-w -O2 -g -fsanitize=address,undefined -fno-sanitize-recover=all'
	@$(call tests_briefly,$(BUILD)/sanitize)

coverage: ## measure the coverage of common/ and cpu/, and fail under the thresholds
	@+$(call other_build,coverage) CC=gcc programs CFLAGS='-O1 -g --coverage'
	@find $(BUILD)/coverage -name '*.gcda' -delete
	@OMP_NUM_THREADS=1 $(call tests_briefly,$(BUILD)/coverage)
	@coverage/report.sh $(BUILD)/coverage

tests_briefly = REQUIRE_GPU=0 $(1)/moe4-tests --quiet
