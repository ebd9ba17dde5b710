# The vLLM plugin's tests, on each release that it supports. See docs/serving.md.

VLLM_RELEASES ?= 0.26.0 0.36.0
VLLM_NEEDS_0.26.0 := compressed-tensors==0.17.0 xgrammar==0.2.1 openai==3.76.1 openai-harmony==0.0.8 \
                     httpx2==2.18.4 httpcore2==2.18.4 truststore==0.10.5 jiter==0.21.0 sniffio==1.3.1
VLLM_NEEDS_0.36.0 := compressed-tensors==0.20.1 xgrammar==0.2.9

# vLLM's own requirements would bring another PyTorch, and gigabytes of kernels.
$(BUILD)/vllm/%/ready: scripts/setup/vllm-requirements.txt make/vllm.mk | $(PYTHON_VENV)/ready
	rm -rf $(@D)
	$(PYTHON_VENV)/bin/uv pip install -q -p $(PYTHON_VENV)/bin/python --no-deps --target $(@D) \
	    -r $< vllm==$* $(VLLM_NEEDS_$*)
	@touch $@

VLLM_TESTS := $(VLLM_RELEASES:%=test-vllm-%)

.PHONY: test-vllm $(VLLM_TESTS)
test-vllm: ## test the plugin with vLLM, after test-python
	@$(MAKE) $(JOBS) --output-sync=target $(VLLM_TESTS)

$(VLLM_TESTS): test-vllm-%: $(BUILD)/vllm/%/ready
	PYTHONPATH=$(<D) $(PYTHON_VENV)/bin/pytest tests/python/test_vllm*.py $(PYTEST)
