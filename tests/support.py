"""Models, tolerances and comparisons that the tests share."""

import gc
import os
import sys
from typing import NamedTuple

import torch
from torch import nn

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Relative error allowed for a short chain of operations. In 32 and 64 bits that is about 16 ulp: each step may
# differ from torch's by an ulp or two (a fused multiply-add, a polynomial). In 16 bits the chain runs in float32,
# so only the last rounding can differ, by one ulp.
TOLERANCE = {torch.float64: 4e-15, torch.float32: 2e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10}


class Target(NamedTuple):
    engine: str
    device: str


def assert_near(actual, expected, scale=1.0, steps=1):
    """Within the table's tolerance for each of `steps`, relative to the value or to `scale`, the size of the inputs."""
    tolerance = TOLERANCE.get(actual.dtype, 0) * steps
    torch.testing.assert_close(
        actual.detach().double().cpu(),
        expected.detach().double().cpu(),
        rtol=tolerance,
        atol=tolerance * scale,
        equal_nan=True,
    )


def assert_same(actual, expected):
    """Two tensors, modules or dicts of tensors are equal bit for bit."""
    actual, expected = (each.state_dict() if hasattr(each, "state_dict") else each for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def mlp(width=8):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 2), nn.Flatten())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.mix = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)))


def bag(*shapes, dtype=torch.float32, device="cpu"):
    """A module with a random parameter of each shape, named by position."""
    return nn.ParameterList(torch.randn(shape).to(device, dtype) for shape in shapes)


def give_gradients(*models, seed=0):
    """The same random gradients for each model."""
    for model in models:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)


def bytecodes(call):
    """How many Python instructions `call` runs."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    previous = sys.gettrace()
    # From Python 3.12, instruction events start only if some frame asked for them beforehand.
    sys._getframe().f_trace_opcodes = True
    # The collector runs weak references' callbacks whenever it likes.
    collecting = gc.isenabled()
    gc.disable()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
        if collecting:
            gc.enable()
    return count
