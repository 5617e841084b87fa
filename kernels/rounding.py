"""Conversions between the bits in memory and the types that kernels compute in.

bfloat16 goes through integer operations: LLVM's `bfloat` calls helpers that a JIT lacks, and Triton's interpreter
truncates. So does float16 on a processor that cannot convert it.
"""

from __future__ import annotations

import math

import torch

from .elementary import copysign, maximum
from .ir import F16, F32, I16, I32, STORAGE, Node, node, where


def decode(raw: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.bfloat16:
        return (raw.to(I32) << 16).bits(F32)
    if dtype == torch.float16:
        return node("from_half", F32, raw)
    value = raw.to(STORAGE[dtype][1])
    return value & 0xFF if dtype == torch.uint8 else value


def encode(value: Node, dtype: torch.dtype) -> Node:
    if dtype == torch.bfloat16:
        bits = value.bits(I32)
        if value.op == "dither":
            return (bits >> 16).to(I16)
        return where(value.isnan(), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
    if dtype == torch.float16:
        return node("to_half", I16, value)
    return value.to(STORAGE[dtype][0])


def from_half(raw: Node) -> Node:
    bits = raw.to(I32)
    shifted = (bits & 0x7FFF) << 13
    normal = shifted + where(shifted >= 0x1F << 23, bits.like(224 << 23), 112 << 23)
    subnormal = ((bits & 0x3FF).to(F32) * 2.0**-24).bits(I32)
    return (where(shifted < 1 << 23, subnormal, normal) | (bits & 0x8000) << 16).bits(F32)


def to_half(value: Node) -> Node:
    magnitude = abs(value)
    bits = magnitude.bits(I32)
    normal = (bits + (0xFFF - (112 << 23)) + (bits >> 13 & 1)) >> 13
    # Adding one half leaves the multiple of 2**-24 in the low bits, rounded by the adder.
    subnormal = (magnitude + 0.5).bits(I32) & 0x7FF
    special = where(value.isnan(), 0x7E00, bits.like(0x7C00))
    result = where(magnitude < 2.0**-14, subnormal, where(magnitude < 65536, normal, special))
    return (result | value.bits(I32) >> 16 & 0x8000).to(I16)


NATIVE_HALF = {
    "from_half": lambda raw: raw.bits(F16).to(F32),
    "to_half": lambda value: value.to(F16).bits(I16),
}


def dither(value: Node, random: Node, dtype: torch.dtype) -> Node:
    """One of the two neighbours of `value` in `dtype`, chosen by 16 random bits so that the mean is `value`."""
    if dtype == torch.bfloat16:
        return where(value.isnan(), math.nan, (value.bits(I32) + random & 0xFFFF0000).bits(F32))
    magnitude = abs(value)
    exponent = maximum(magnitude.bits(I32) & 0x7F800000, random.like(113 << 23))
    spacing = (exponent - (10 << 23)).bits(F32)
    finite = magnitude < 65504
    steps = where(finite, magnitude * ((254 + 10 << 23) - exponent).bits(F32), 0)
    below = steps.to(I32).to(F32)
    up = random.to(F32) * 2.0**-16 < steps - below
    return where(finite, copysign(where(up, below + 1, below) * spacing, value), value)
