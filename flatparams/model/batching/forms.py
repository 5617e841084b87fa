"""The everyday layers' functions, for plain tensors that all have the members along their first axis.

Each takes the arguments of its namesake in torch.nn.functional, and returns NotImplemented for those it leaves to vmap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...compat.transforms import dual_level, transforms_active

# With fewer columns, MKL's products are slow: the input's gradient for 8 layers of 1000 x 1024 took 16 ms, and 0.7 on
# rows. With smaller weights, an autograd function of ours costs more than it saves.
_FEW_COLUMNS, _LARGE_WEIGHTS = 16, 1 << 16


def _on_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


class _OnRows(torch.autograd.Function):
    """The same, with a gradient that is laid out as the weight is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _on_rows(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight), (for_x, _, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous()
        return gradient.bmm(weight) if for_x else None, gradient.mT.bmm(x), gradient.sum(1) if for_bias else None


def linear_on_columns(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[K, inputs, batch] to [K, outputs, batch]. On rows, the weight's gradient comes transposed and is copied."""
    if x.shape[2] < _FEW_COLUMNS and weight.is_cpu and weight.numel() >= _LARGE_WEIGHTS:
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return _on_rows(x.mT.contiguous(), weight, bias).mT
        if not (transforms_active() or dual_level() >= 0 or torch.is_autocast_enabled("cpu")):
            return _OnRows.apply(x.mT.contiguous(), weight, bias).mT
    return torch.bmm(weight, x) if bias is None else torch.baddbmm(bias.unsqueeze(2), weight, x)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if input.ndim < 2 or weight.ndim != 3 or (bias is not None and bias.ndim != 2) or not input.numel():
        return NotImplemented
    x = input if input.ndim == 3 else input.reshape(len(input), -1, input.shape[-1])
    # Either the output or the weight's gradient is copied, so choose the smaller.
    if weight.requires_grad and torch.is_grad_enabled() and x.shape[1] <= x.shape[2]:
        y = linear_on_columns(x.mT, weight, bias).mT.contiguous()
    else:
        y = _on_rows(x, weight, bias)
    return y if input.ndim == 3 else y.view(*input.shape[:-1], -1)


def folded(x: Tensor) -> Tensor:
    """[K, batch, channels, ...] as [batch, K * channels, ...], which is how the last such layer left it in memory."""
    return x.transpose(0, 1).flatten(1, 2)


def unfolded(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1)).transpose(0, 1)


def _flat(stack: Tensor | None) -> Tensor | None:
    return None if stack is None else stack.flatten(0, 1)


def _pair(value: Any) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (2 // len(values))


def _on_patches(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Any:
    """A 2-D convolution as a product with its patches, if copying those is less work than copying the kernels."""
    (count, batch, channels, *image), (outputs, inputs, *kernel) = x.shape, weight.shape[1:]
    strides, pads = _pair(stride), _pair(padding)
    height, width = ((size + 2 * pad - k) // step + 1 for size, pad, k, step in zip(image, pads, kernel, strides))
    patch, patches = inputs * kernel[0] * kernel[1], batch * height * width
    if channels != inputs or min(batch, height, width) < 1 or patches * (patch + outputs) > patch * outputs:
        return NotImplemented
    x = F.pad(x, (pads[1], pads[1], pads[0], pads[0])) if any(pads) else x
    x = x.unfold(3, kernel[0], strides[0]).unfold(4, kernel[1], strides[1]).permute(0, 2, 5, 6, 1, 3, 4)
    y = linear_on_columns(x.reshape(count, patch, patches), weight.flatten(2), bias)
    return y.view(count, outputs, batch, height, width).permute(2, 0, 1, 3, 4).contiguous().transpose(0, 1)


def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Any:  # fmt: skip
    if input.ndim != weight.ndim:
        return NotImplemented
    # A grouped convolution needs the members' kernels side by side, and in their rows they are not.
    plain = weight.ndim == 5 and groups == 1 and not isinstance(padding, str) and _pair(dilation) == (1, 1)
    if plain and weight.is_cpu and (y := _on_patches(input, weight, bias, stride, padding)) is not NotImplemented:
        return y
    count, function = len(weight), (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 4]
    shared = groups == 1 and not input.stride(0) and not input.requires_grad
    x, groups = (input[0], 1) if shared else (folded(input), groups * count)
    return unfolded(function(x, weight.flatten(0, 1), _flat(bias), stride, padding, dilation, groups), count)


def batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if training and not all(each is None or each.is_contiguous() for each in (running_mean, running_var)):
        raise RuntimeError("The members share these statistics, so they must update them in turn.")
    mean, variance, weight, bias = map(_flat, (running_mean, running_var, weight, bias))
    return unfolded(F.batch_norm(folded(input), mean, variance, weight, bias, training, momentum, eps), len(input))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    count = len(input)
    return unfolded(F.group_norm(folded(input), num_groups * count, _flat(weight), _flat(bias), eps), count)


def _spread(stack: Tensor, ndim: int) -> Tensor:
    """With axes after the first, so that it broadcasts as one member's would."""
    return stack.view(len(stack), *[1] * (ndim - stack.ndim), *stack.shape[1:]) if stack.ndim < ndim else stack


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:  # fmt: skip
    shape, ndim = tuple(normalized_shape), input.ndim
    if ndim <= len(shape) or any(each is not None and each.shape[1:] != shape for each in (weight, bias)):
        return NotImplemented
    y = F.layer_norm(input, shape, None, None, eps)
    if weight is None:
        return y if bias is None else NotImplemented
    scale = _spread(weight, ndim)
    return (y * scale if bias is None else torch.addcmul(_spread(bias, ndim), y, scale)).to(y.dtype)


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    """vmap would copy the tables into one, where an index past the end reads the next member's."""
    if max_norm is not None or scale_grad_by_freq or sparse or input.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("The members must look these up in turn.")
    count, size, width = weight.shape
    rows = input.long().reshape(count, -1, 1)
    y = weight.gather(1, rows.expand(-1, -1, width))
    if padding_idx is not None:
        y = torch.where(rows == padding_idx % size, y.detach(), y)
    return y.view(*input.shape, width)


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kw: Any) -> Any:
    """vmap has no rule for the fused kernels, and calls them once for each member."""
    batch = query.shape[:2]
    if query.ndim != 5 or any(each.ndim != 5 or each.shape[:2] != batch for each in (key, value)):
        return NotImplemented
    if attn_mask is not None:
        mask = _spread(attn_mask, 5)
        shared = not mask.stride(0) and mask.shape[1] == 1 and not mask.requires_grad
        attn_mask = mask[0] if shared else mask.expand(*batch, -1, -1, -1).flatten(0, 1)
    query, key, value = (each.flatten(0, 1) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kw).unflatten(0, batch)


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor | None,
    in_bias: Tensor | None, bias_k: Any, bias_v: Any, add_zero_attn: bool, dropout_p: float, out_weight: Tensor,
    out_bias: Tensor | None, *, training: bool = True, key_padding_mask: Tensor | None = None,
    need_weights: bool = True, attn_mask: Tensor | None = None, is_causal: bool = False,
    average_attn_weights: bool = True, **others: Any,
) -> Any:  # fmt: skip
    unusual = need_weights or add_zero_attn or bias_k is not None or bias_v is not None
    unusual = unusual or any(each is not None and each is not False for each in others.values())
    if unusual or in_weight is None or query.ndim != 4 or key.shape != value.shape or key.shape[2:] != query.shape[2:]:
        return NotImplemented
    count, length, batch, _ = query.shape
    for mask, rows in ((attn_mask, length), (key_padding_mask, batch)):
        if mask is not None and (mask.shape != (count, rows, key.shape[1]) or not mask.is_floating_point()):
            return NotImplemented
    if is_causal and attn_mask is None:
        return NotImplemented
    is_causal = is_causal and key_padding_mask is None
    mask = None if is_causal or attn_mask is None else attn_mask[:, None, None]
    if key_padding_mask is not None:
        mask = key_padding_mask[:, :, None, None] + (0 if mask is None else mask)
    if query is key is value:
        projected = linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3, 1)
        projected = map(linear, (query, key, value), in_weight.chunk(3, 1), biases)
    q, k, v = (each.unflatten(3, (heads, -1)).permute(0, 2, 3, 1, 4) for each in projected)
    y = attention(q, k, v, mask, dropout_p if training else 0.0, is_causal)
    return linear(y.permute(0, 3, 1, 2, 4).flatten(3), out_weight, out_bias), None


# With the position of the argument that must differ between the members for the form to beat vmap, if there is one.
FORMS: dict[Any, tuple[Callable[..., Any], int | None]] = {
    F.linear: (linear, 1),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), (convolution, 1)),
    F.batch_norm: (batch_norm, None),
    F.group_norm: (group_norm, None),
    F.layer_norm: (layer_norm, None),
    F.embedding: (embedding, 1),
    F.scaled_dot_product_attention: (attention, None),
    F.multi_head_attention_forward: (multi_head_attention, None),
}
