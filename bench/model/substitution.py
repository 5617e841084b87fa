"""Running a model on a vector of weights."""

from __future__ import annotations

from typing import Any

from torch.func import functional_call

from ..ensemble.sides import all_agree, backward, members
from ..harness import Contest, flat_of, job
from ..models import Setting


@job("flat.call, forward + backward")
def flat_call(setting: Setting) -> Contest:
    (model,), x, results = members(setting, 1), setting.batch(), list[Any]()
    flat = flat_of(model, setting)
    weights = flat.to_vector().requires_grad_()
    shapes = {name: model.get_parameter(name).shape for name in flat.names}
    sizes = [shape.numel() for shape in shapes.values()]

    def split() -> Any:
        pieces = zip(shapes.items(), weights.split(sizes))
        return functional_call(model, {name: piece.view(shape) for (name, shape), piece in pieces}, x)

    ours, theirs = (backward(forward, [weights], results) for forward in (lambda: flat.call(weights, x), split))
    return Contest(ours, {"functional_call": theirs}, lambda: all_agree(results))
