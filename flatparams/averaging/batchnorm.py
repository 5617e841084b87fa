"""Recomputes BatchNorm's running statistics, since those of an average of weights are not the average of theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.dynamo import untraced
from ..compat.layers import BATCH_NORM
from ..compat.trees import tree_map_only
from .tracked import Tracked


def _run_batch(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(batch[0] if isinstance(batch, (tuple, list)) else batch)


def _keeps_statistics(module: Any) -> bool:
    return isinstance(module, BATCH_NORM) and module.track_running_stats


def _recompute(loader: Iterable[Any], model: nn.Module, device: Any, forward: Callable[[Any, Any], Any]) -> None:
    layers: list[Any] = list(filter(_keeps_statistics, model.modules()))
    if not layers:
        # Only a stack visits modules that are not its own: its members.
        visited: list[nn.Module] = []
        model.apply(visited.append)
        if any(map(_keeps_statistics, visited)):
            raise TypeError(
                "A stack has no BatchNorm layers of its own. Give update_bn the Ensemble, or an EMA of that."
            )
        return
    device = next(layers[0].buffers()).device if device is None else device
    seen: dict[nn.Module, int] = {}

    def weigh(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Makes the running statistics the mean over values, so that a small last batch counts for less."""
        if layer not in seen:
            layer.reset_running_stats()
        values = next(iter((*args, *kwargs.values()))).numel()
        seen[layer] = seen.get(layer, 0) + values
        layer.momentum = values / max(seen[layer], 1)

    before = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # Not eval(): some modules override it to change their weights.
            module.training = False
        for layer in layers:
            undo.callback(setattr, layer, "momentum", layer.momentum)
            undo.enter_context(layer.register_forward_pre_hook(weigh, with_kwargs=True))
            layer.training = True
        try:
            for batch in loader:
                batch = dict(batch) if isinstance(batch, Mapping) else batch
                forward(model, tree_map_only(Tensor, lambda tensor: tensor.to(device), batch))
            if not seen:
                raise ValueError("No batch reached a BatchNorm layer. Is the loader empty, or a spent iterator?")
        except BaseException:
            for buffer, kept in before:
                buffer.copy_(kept)
            raise


@untraced
def update_bn(
    loader: Iterable[Any], model: Any, device: Any = None, *, forward: Callable[[Any, Any], Any] | None = None
) -> None:
    """Sets every BatchNorm layer's running statistics to those of one pass over `loader`.

    The other layers run in eval mode, as they will when the statistics are used. If the pass fails, nothing changes.

    loader: gives inputs, tuples that start with the input, or dicts of keyword arguments.
    model: a module; or an EMA or SWA, whose average gets the statistics while its model keeps its own.
    device: where to move the batches. By default, to the first BatchNorm layer's.
    forward: `forward(model, batch)` runs a batch of any other form.

    >>> model = torch.nn.BatchNorm1d(1)
    >>> fp.update_bn([torch.tensor([[4.0], [6.0]])], model)
    >>> model.running_mean
    tensor([5.])
    """
    module = model._module if isinstance(model, Tracked) else model
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"update_bn takes a loader, then a module or an EMA or SWA of one; got {type(model).__name__} second."
        )
    if module is model:
        _recompute(loader, module, device, forward or _run_batch)
        return
    with model.applied():
        _recompute(loader, module, device, forward or _run_batch)
        average = model.weights
        for name, layer in module.named_modules():
            for key, buffer in layer.named_buffers(name) if isinstance(layer, BATCH_NORM) else ():
                if key in average:
                    average[key] = buffer
