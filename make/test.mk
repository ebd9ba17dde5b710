# The main job, the tests, and the builds that look for more in them.

TINY := tests/data/granite

# $(call other_build,FOLDER) builds the CPU device alone, beside the main build.
other_build = $(MAKE) $(JOBS) BUILD=$(BUILD)/$(1) CUDA=0

.PHONY: run test test-goldens sanitize coverage
run: ## verify moe4, then compute a layer of a small real checkpoint
	@scripts/setup/packages.sh build
	@$(MAKE) $(JOBS) $(BUILD)/moe4
	$(BUILD)/moe4 verify
	$(BUILD)/moe4 run $(TINY)/checkpoint --layer 12 --input $(TINY)/input.safetensors \
	    --output $(BUILD)/output.safetensors

test: ## run the tests (TESTS=pattern for some), and the goldens under gcc and clang
	@scripts/setup/packages.sh test
	@$(MAKE) $(JOBS) all
ifeq ($(TESTS),)
	@$(MAKE) test-goldens
	@scripts/gate/stamp.sh '$(GPU_DIGEST)' || true
	$(BUILD)/moe4-tests --except goldens/the_oracle_reproduces
else
	$(BUILD)/moe4-tests $(foreach pattern,$(TESTS),$(call quote,$(pattern)))
endif

test-goldens:
	@+for run in gcc:2 clang:1; do \
	    compiler=$${run%:*} threads=$${run#*:}; \
	    $(call other_build,cpu-$$compiler) CC=$$compiler $(BUILD)/cpu-$$compiler/moe4 || exit; \
	    echo "Goldens, built with $$compiler, with --threads $$threads:"; \
	    MOE4_ROOT=. $(BUILD)/cpu-$$compiler/moe4 golden check --device cpu \
	        --threads $$threads || exit; \
	done

# The tests of scripts run none of the C code that these builds watch. A test of verify runs every
# golden, so they need not run again one operator at a time. The judge's searches of biased routers
# take too long in these builds.
tests_briefly = REQUIRE_GPU=0 $(1)/moe4-tests --quiet --except gate/ --except mutants/ \
    --except packages/ --except goldens/the_oracle_reproduces --except reaches_every_row \
    --except later_router/sigmoid_logit_biased --except later_router/softmax_biased

# Without warnings, since sanitizers make gcc give false ones.
sanitize: ## run the tests under AddressSanitizer and UndefinedBehaviorSanitizer (SANITIZE_SHARD=I/N)
	@scripts/setup/packages.sh test
	@+$(call other_build,sanitize) CC=gcc programs \
	    CFLAGS='-w -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	@$(call tests_briefly,$(BUILD)/sanitize) $(SANITIZE_SHARD:%=--shard %)

# On one thread, since the atomic counters that threads need make the oracle many times slower.
# Tests that only repeat or enlarge what others do would count no new line.
REPEATING := verify/without_a_gpu_checks most_tokens 2_to_the_31 150000 over_the_whole_range \
             probe/goldens of_one_bit limits/a_command
coverage: ## measure the coverage of the library's CPU side, and fail under the thresholds
	@scripts/setup/packages.sh coverage
	@+$(call other_build,coverage) CC=gcc programs CFLAGS='-O1 --coverage -fprofile-update=single'
	@find $(BUILD)/coverage -name '*.gcda' -delete
	@OMP_THREAD_LIMIT=1 $(call tests_briefly,$(BUILD)/coverage) \
	    --except share_a_layer --except thread_pool/ --except thread_count/ \
	    $(REPEATING:%=--except %)
	@$(BUILD)/coverage/moe4-tests --quiet thread_pool/
	@coverage/report.sh $(BUILD)/coverage

# The pool and its tests alone are counted on several threads.
$(addsuffix /common/base/parallel.o,%/coverage/obj %/coverage/obj/tests): \
    private MOE4_CFLAGS += -fprofile-update=atomic
