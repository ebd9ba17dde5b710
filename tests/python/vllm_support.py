"""Runs vLLM's own classes without a GPU. `make test-vllm` puts each release on the path."""

import gc
import importlib.metadata
import importlib.util
import json
import os
import shutil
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
    from vllm.model_executor.layers.fused_moe.router import router_factory

    def plain_linear(layer, **options):
        layer.cpu_linear = torch.nn.functional.linear

    type(current_platform).check_and_update_config = mock.Mock()  # it prepares for an engine
    router_factory.current_platform = mock.Mock(is_cpu=lambda: False)  # the routers of a GPU
    utils.dispatch_cpu_unquantized_gemm = plain_linear
    CustomOp.dispatch_forward = lambda self, **options: self.forward_native
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):  # looked up, never called
        setattr(torch.ops._C, name, None)


def build_quantized_linears_without_kernels():
    """They have none for the CPU. So they load, for moe4 to take, and compute nothing."""
    from vllm.model_executor.layers.quantization import fp8, modelopt
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes

    kernel = mock.Mock(**{"input_quant_key.return_value": None})
    for source in (fp8, modelopt, schemes.compressed_tensors_w4a4_nvfp4):
        for name in ("init_nvfp4_linear_kernel", "init_fp8_linear_kernel", "select_linear_kernel"):
            setattr(source, name, lambda *given, **named: kernel)


def inspect_models_in_this_process():
    """vLLM would import itself again in a subprocess for each family."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def edited(source, target, **changes):
    shutil.copytree(source, target)
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


def reload_weights(model, config, path, arrange=iter):
    from vllm.model_executor.model_loader import get_model_loader, reload

    config.model_config.model = str(path)
    weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
    assert not hasattr(model, "_ckpt_param_names")  # the mark of a direct reload
    reload.initialize_layerwise_reload(model)
    model.load_weights(arrange(weights))
    reload.finalize_layerwise_reload(model, config.model_config)


use_cpu_platform()
build_quantized_linears_without_kernels()
inspect_models_in_this_process()

import moe4.vllm  # noqa: E402
from scripts.vllm import activations, layouts, models, ranks  # noqa: E402

__all__ = ["activations", "edited", "layouts", "models", "ranks", "reload_weights"]

moe4.vllm.register()
activations.let_qwen_read_them()
gc.freeze()  # vLLM collects garbage twice for each model that it loads
