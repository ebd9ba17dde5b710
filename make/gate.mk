# The gate, and the check on a GPU that keeps its stamp fresh. See docs/ci.md.

BUNDLE ?= $(BUILD)/moe4-bundle
GPU_RESULTS := $(BUILD)/gpu-results
GATE_BUILD := cpu-$(notdir $(call program_of,$(CC)))
ARCHIVE ?= moe4-results.tar.gz

.PHONY: gate stamp gpu-check gpu-bundle gpu-import gpu-ratios loops bundle-folder
gate: ## fail unless the stamp is fresh and the oracle reproduces the goldens; needs no GPU or nvcc
	@scripts/gate/stamp.sh '$(GPU_DIGEST)'
	@scripts/setup/packages.sh build
	@+$(call other_build,$(GATE_BUILD)) $(BUILD)/$(GATE_BUILD)/moe4
	MOE4_ROOT=. $(BUILD)/$(GATE_BUILD)/moe4 golden check --device cpu $(GATE_OPTIONS)

stamp: ## only say whether the stamp is fresh
	@scripts/gate/stamp.sh '$(GPU_DIGEST)'

gpu-check: gpu-bundle ## check everything on this machine's GPU and write the stamp (STEPS=...)
	@$(BUNDLE)/check.sh --out $(BUILD) $(STEPS); status=$$?; [ $$status -le 1 ] && \
	    scripts/gate/import.sh $(BUILD)/moe4-results.tar.gz '$(GPU_DIGEST)' $(GPU_RESULTS) && \
	    [ $$status = 0 ]

gpu-bundle: ## make a folder that does that check on another machine
	@[ '$(CUDA)' = 1 ] || { echo 'The GPU check needs a build with CUDA, and so nvcc.' >&2; exit 2; }
	@scripts/setup/packages.sh bundle
	@$(MAKE) $(JOBS) bundle-folder

gpu-import: ## take in the archive that the bundle left (ARCHIVE=file)
	@scripts/gate/import.sh $(call quote,$(ARCHIVE)) '$(GPU_DIGEST)' $(GPU_RESULTS)

gpu-ratios: ## record that archive's ratios to the floor, which later checks hold its GPU to
	@scripts/gate/record_ratios.sh $(call quote,$(ARCHIVE)) '$(GPU_DIGEST)'

# The bundle's programs differ from the build's in two ways: gpu/ counts its lines, and the small
# libraries are linked in. Packing is not counted: threads would fight over the counters of its
# loops, and take many times as long.
COUNTED := $(BUILD)/counted
GPU_SOURCES := $(filter-out gpu/pack.c,$(filter gpu/%,$(LIBRARY_SOURCES)))
COUNTED_OBJECTS := $(GPU_SOURCES:gpu/%.c=$(COUNTED)/%.o)
BUNDLE_OBJECTS := $(TOOL_OBJECTS) $(COUNTED_OBJECTS) \
                  $(filter-out $(call objects,$(GPU_SOURCES)),$(LIBRARY_OBJECTS))
BUNDLE_LIBS = --coverage $(TOOL_LIBS) \
              $(patsubst -lxxhash,-l:libxxhash.a,$(MOE4_LIBS:-ljansson=-l:libjansson.a))

$(COUNTED)/%.o: private MOE4_CFLAGS += --coverage -fprofile-update=atomic
$(COUNTED)/%.o: gpu/%.c $(TOOLKIT) FORCE
	$(compile)

$(COUNTED)/moe4: $(MAIN_OBJECT) $(BUNDLE_OBJECTS) $(BUILD)/link.flags
	$(link) $(BUNDLE_LIBS)

$(COUNTED)/moe4-tests: $(TEST_OBJECTS) $(BUNDLE_OBJECTS) $(BUILD)/link.flags
	$(link) $(TEST_LIBS) $(BUNDLE_LIBS)

# A finding goes into the bundle, whose check it fails. Its old date makes the next run look again.
HOPPER_OBJECTS := $(filter %_sm90a.o,$(LIBRARY_OBJECTS))
$(COUNTED)/loops.txt: $(HOPPER_OBJECTS) scripts/gate/loops.py
	@[ '$(CUDA)' = 1 ] || { echo 'Reading the kernels needs a build with CUDA.' >&2; exit 2; }
	@mkdir -p $(@D)
	@scripts/gate/loops.py $(HOPPER_OBJECTS) >$@ 2>&1 || { cat $@ >&2; touch -d @1 $@; }

loops: $(COUNTED)/loops.txt ## fail if a prefill loop holds a wide multiplication; needs no GPU
	@grep '^OK' $<

bundle-folder: $(COUNTED)/moe4 $(COUNTED)/moe4-tests $(COUNTED)/loops.txt
	@scripts/gate/bundle.sh $(COUNTED) $(BUNDLE) $(COUNTED_OBJECTS:.o=.gcno)

-include $(COUNTED_OBJECTS:.o=.d)
