"""Runs vLLM's own classes without a GPU. `make test-vllm` puts each release on the path."""

import gc
import importlib.metadata
import importlib.util
import os
import sys
from unittest import mock

import pytest
import torch

from support import ROOT

if not importlib.util.find_spec("vllm"):
    pytest.skip("it needs vLLM: `make test-vllm` runs it", allow_module_level=True)
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
sys.path.append(str(ROOT))


def use_cpu_platform():
    """The wheel has kernels only for CUDA, so dense layers take PyTorch's."""
    version = importlib.metadata.version

    def of_cpu_build(name):
        return version(name) + ("+cpu" if name == "vllm" else "")

    with mock.patch("importlib.metadata.version", of_cpu_build):
        from vllm.platforms import current_platform

        assert current_platform.is_cpu()

    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers import utils

    def plain_linear(layer, **options):
        layer.cpu_linear = torch.nn.functional.linear

    type(current_platform).check_and_update_config = mock.Mock()  # it prepares for an engine
    utils.dispatch_cpu_unquantized_gemm = plain_linear
    CustomOp.dispatch_forward = lambda self, **options: self.forward_native
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):  # looked up, never called
        setattr(torch.ops._C, name, None)


def inspect_models_in_this_process():
    """vLLM would import itself again in a subprocess for each family."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


use_cpu_platform()
inspect_models_in_this_process()

import moe4.vllm  # noqa: E402
from scripts.vllm import activations, layouts, models, ranks  # noqa: E402

__all__ = ["activations", "layouts", "models", "ranks"]

moe4.vllm.register()
activations.let_qwen_read_them()
gc.freeze()  # vLLM collects garbage twice for each model that it loads
