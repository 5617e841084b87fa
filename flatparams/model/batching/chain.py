"""A Sequential of torch's everyday layers runs as their forms, with no vmap and no module calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ...compat.transforms import has_global_hooks
from . import forms
from .arguments import Arguments


def _elementwise(layer: nn.Module, x: Tensor) -> Any:
    return layer.forward(x)


def _dropout(layer: nn.Dropout, x: Tensor) -> Any:
    return nn.functional.dropout(x, layer.p, layer.training)


def _flatten(layer: nn.Flatten, x: Tensor) -> Any:
    if x.ndim <= -min(layer.start_dim, layer.end_dim):
        return NotImplemented
    return x.flatten(*(dim + (dim >= 0) for dim in (layer.start_dim, layer.end_dim)))


def _pool(layer: nn.Module, x: Tensor) -> Any:
    return forms.unfolded(layer.forward(forms.folded(x)), len(x)) if x.ndim == 5 else NotImplemented


def _linear(layer: nn.Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return forms.linear(x, weight, bias)


def _convolution(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if layer.padding_mode != "zeros":
        return NotImplemented
    return forms.convolution(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _batch_norm(layer: Any, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, batches: Any) -> Any:
    fits = x.ndim in ((3, 4) if type(layer) is nn.BatchNorm1d else (5,))
    if not fits or layer.momentum is None or layer.track_running_stats != (mean is not None):
        return NotImplemented
    if layer.training and batches is not None:
        batches.add_(1)
    return forms.batch_norm(x, mean, variance, weight, bias, layer.training or mean is None, layer.momentum, layer.eps)


def _group_norm(layer: nn.GroupNorm, x: Tensor, weight: Any, bias: Any) -> Any:
    return forms.group_norm(x, layer.num_groups, weight, bias, layer.eps)


def _layer_norm(layer: nn.LayerNorm, x: Tensor, weight: Any, bias: Any) -> Any:
    return forms.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _embedding(layer: nn.Embedding, x: Tensor, weight: Tensor) -> Any:
    options = layer.max_norm, layer.norm_type, layer.scale_grad_by_freq, layer.sparse
    return forms.embedding(x, weight, layer.padding_idx, *options)


_ELEMENTWISE = (
    *(nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_AFFINE = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# By exact type: the function, and the names of the tensors that it takes.
_LAYERS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **dict.fromkeys(_ELEMENTWISE, (_elementwise, ())),
    **dict.fromkeys((nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), (_pool, ())),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), (_convolution, _AFFINE)),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d), (_batch_norm, _AFFINE + _STATISTICS)),
    nn.Dropout: (_dropout, ()),
    nn.Flatten: (_flatten, ()),
    nn.Linear: (_linear, _AFFINE),
    nn.GroupNorm: (_group_norm, _AFFINE),
    nn.LayerNorm: (_layer_norm, _AFFINE),
    nn.Embedding: (_embedding, ("weight",)),
}


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and "forward" not in vars(module):
        for child in module:
            yield from _layers(child)
    else:
        yield module


class Chain:
    tried, failures = False, frozenset[Any]()

    def __init__(self, steps: list[tuple[Callable[..., Any], nn.Module, list[int]]]) -> None:
        self.steps = steps

    @classmethod
    def of(cls, model: nn.Module, own: Sequence[Tensor]) -> Chain | None:
        """None unless the model is such a Sequential, and there is a stack for each of its tensors."""
        places: dict[int, Any] = {id(None): -1} | {id(tensor): index for index, tensor in enumerate(own)}
        steps = []
        for layer in _layers(model):
            if type(layer) not in _LAYERS or "forward" in vars(layer):
                return None
            function, names = _LAYERS[type(layer)]
            indices: list[Any] = [places.get(id(getattr(layer, name, layer))) for name in names]
            if None in indices:
                return None
            steps.append((function, layer, indices))
        return cls(steps)

    def accepts(self, arguments: Arguments) -> bool:
        if len(arguments.args) != 1 or arguments.kwargs or arguments.structure is not None:
            return False
        return bool(arguments.varying or type(arguments.args[0]) is Tensor) and not has_global_hooks()

    def call(self, stacks: Sequence[Tensor], arguments: Arguments, inputs: Sequence[Tensor]) -> Any:
        x = inputs[0] if inputs else arguments.args[0].expand(arguments.count, *arguments.args[0].shape)
        at: Any = [*stacks, None].__getitem__
        columns = False
        for function, layer, indices in self.steps:
            # From one linear layer to the next, a batch stays transposed.
            if function is _linear and x.ndim == 3:
                x, columns = forms.linear_on_columns(x if columns else x.mT, *map(at, indices)), True
                continue
            if columns and function is not _elementwise and function is not _dropout:
                x, columns = x.mT, False
            x = function(layer, x, *map(at, indices))
            if x is NotImplemented:
                raise RuntimeError(f"{layer} has no form for this input.")
        return (x.mT if columns else x).contiguous()
