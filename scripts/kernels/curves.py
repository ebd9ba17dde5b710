"""The oracle's activations at every finite bf16, which the recorder tabulates for the kernels."""

import numpy as np
from ml_dtypes import bfloat16

import moe4
from scripts.kernels.layers import Array, Layer

_WIDTH = 64
_ALL = np.arange(1 << 16, dtype=np.uint16)
# A sum gives no -0, and Inf would spoil the other channels of its token.
INPUTS = _ALL[(_ALL & 0x7FFF < 0x7F80) & (_ALL != 0x8000)]


def _picking(layer: Layer, columns: Array) -> moe4.Bank:
    """Each row copies its column of x."""
    ones = np.eye(2 * _WIDTH, dtype=np.uint8)[None, columns]
    if layer.format.name == "bf16":
        return moe4.Bank("bf16", ones.astype(bfloat16).view(np.uint16))
    codes = 2 * ones  # E2M1's 1
    scales = np.full((1, len(columns), 2 * _WIDTH // 16), 0x38, np.uint8)  # E4M3's 1
    return moe4.Bank("nvfp4", codes[..., ::2] | codes[..., 1::2] << 4, scales)


def table(layer: Layer, variant: str, u: float) -> Array:
    """h for each g of INPUTS. Without a gate they are u."""
    rows = np.arange(2 * _WIDTH) % _WIDTH
    varying, constant = _picking(layer, rows), _picking(layer, rows + _WIDTH)
    gate, up = (None, varying) if "relu2" in layer.traits else (varying, constant)
    built = moe4.Layer(gate, up, varying, device="cpu", variant=variant, **layer.activation.moe4)
    g = np.resize(INPUTS, (-(-len(INPUTS) // _WIDTH), _WIDTH))
    x = np.hstack([g, np.full(g.shape, u, bfloat16).view(np.uint16)])
    routes = np.zeros((len(x), 1), np.int32), np.ones((len(x), 1), np.float32)
    h: Array = built.trace(x, *routes, stages=["h"])["h"]
    return h[:, 0, :_WIDTH].ravel()[: len(INPUTS)]
