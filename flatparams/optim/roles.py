"""Which of a model's parameters are hidden matrices, for an optimizer that treats those apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..ensemble.stacked import one_member, one_of
from .following import Names
from .groups import layout_of

MATRIX, STACK, OTHER = "matrix", "stack", "other"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_ELEMENTWISE = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# How transformers and timm declare an output layer.
_DECLARATIONS = ("get_output_embeddings", "get_classifier")


def _task_heads(module: Any) -> list[nn.Module]:
    """A transformers classifier declares no output layer. It is the one beside the base model that gives the labels."""
    with contextlib.suppress(AttributeError):
        base, widths = module.base_model, (1, module.config.num_labels)
        beside = (layer for child in module.children() if base not in (child, module) for layer in child.modules())
        return [layer for layer in beside if isinstance(layer, nn.Linear) and layer.out_features in widths]
    return []


def _outputs(model: nn.Module) -> set[Tensor]:
    """Any module may declare one, since the model may be wrapped."""
    found: set[Tensor] = {p for module in model.modules() for head in _task_heads(module) for p in head.parameters()}
    for module, method in itertools.product(model.modules(), _DECLARATIONS):
        with contextlib.suppress(AttributeError, NotImplementedError):
            declared = getattr(module, method)()
            for layer in declared if isinstance(declared, (tuple, list)) else [declared]:
                found.update(layer.parameters())
    return found


def _role(model: nn.Module, name: str, parameter: Tensor) -> str:
    # A parametrized weight belongs to the layer that it stands in.
    *path, leaf = name.split(".")
    if "parametrizations" in path:
        path, leaf = path[: path.index("parametrizations")], path[-1]
    layer = model.get_submodule(".".join(path))
    if parameter.ndim < 2 or isinstance(layer, _ELEMENTWISE) or "bias" in leaf or "embed" in leaf:
        return OTHER
    # Gains are shaped to broadcast, and so are a vision transformer's tokens and positions.
    if parameter.ndim > 2 and sum(size > 1 for size in parameter.shape) < 2:
        return OTHER
    if parameter.ndim == 2 or isinstance(layer, _CONVOLUTIONS):
        return MATRIX
    return OTHER if len(parameter) == 1 else STACK if parameter.ndim == 3 else MATRIX


def roles(model: nn.Module | None, known: Names, others: Sequence[str]) -> dict[Tensor, str]:
    """The role of each of the model's parameters. Those that match a glob in `others` are not hidden matrices."""
    if model is None:
        return {}
    # The layers of `ens.stacked` are those of a member, under the same names.
    layers, named = one_member(model), dict(model.named_parameters(remove_duplicate=False))
    outputs, parameters = _outputs(layers), list(known)
    excluded: set[Tensor] = {named[name] for name, own in layers.named_parameters() if own in outputs}
    layout = layout_of(parameters, known)
    for glob in others:
        with contextlib.suppress(ValueError):  # the model may have lost what it matched
            excluded.update(parameters[index] for index in layout.matching(glob))
    found = dict.fromkeys(excluded, OTHER)
    for name, parameter in named.items():
        if found.get(parameter) != OTHER:
            found[parameter] = _role(layers, name, one_of(parameter))
    return found
