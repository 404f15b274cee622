"""Neural networks that run inside a kernel, with all the names of `jitcore.coop`."""

from jitcore.coop import (
    CoopVec,
    MatrixView,
    accumulate,
    cast,
    matvec,
    outer_product_accumulate,
    pack,
    unpack,
    view,
    zeros_like,
)
from jitcore.nn.activations import (
    Exp,
    Exp2,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Sine,
    Softplus,
    Squareplus,
    Tanh,
)
from jitcore.nn.composite import Composite
from jitcore.nn.encodings import (
    Frequency,
    OneBlob,
    SinEncode,
    SphericalHarmonics,
    TriangleWave,
    TriEncode,
)
from jitcore.nn.grid import Grid
from jitcore.nn.hashgrid import HashEncodingLayer, HashGridEncoding
from jitcore.nn.layers import Cast, Linear, ScaleAdd, Sequential
from jitcore.nn.module import Module
from jitcore.nn.permuto import PermutoEncoding

__all__ = [
    "Module", "Sequential", "Composite", "Linear", "Cast", "ScaleAdd",
    "ReLU", "LeakyReLU", "SiLU", "Sigmoid", "Softplus", "Squareplus", "Sine", "Tanh", "Exp", "Exp2",
    "SinEncode", "TriEncode", "Frequency", "TriangleWave", "OneBlob", "SphericalHarmonics",
    "Grid", "HashGridEncoding", "PermutoEncoding", "HashEncodingLayer",
    "CoopVec", "MatrixView", "view", "pack", "unpack", "zeros_like", "cast",
    "matvec", "outer_product_accumulate", "accumulate",
]  # fmt: skip
