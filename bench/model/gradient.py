"""Manual steps, and the gradients as a Vector."""

from __future__ import annotations

import torch

from flatparams.model.gradient import assign

from ..agreement import agree
from ..harness import Contest, flat_of, job
from ..models import Setting, trainable
from ..vectors.sides import agreement, pair

# Gradients are about 0.01, and a step must show in 16-bit weights.
_LR = 10.0


@job("vector grad.tensor")
def gradient_tensor(setting: Setting) -> Contest:
    """Each call starts from separate gradients, as backward leaves them, and ends with views of one tensor."""
    flat, parameters = flat_of(model := setting.model(), setting), trainable(setting.model(gradients=True))
    own, gradients = trainable(model), [parameter.grad for parameter in parameters]

    def ours() -> torch.Tensor:
        assign(own, gradients)
        return flat.grad.tensor

    def theirs() -> torch.Tensor:
        assign(parameters, gradients)
        tensor = torch._utils._flatten_dense_tensors(gradients)
        assign(parameters, torch._utils._unflatten_dense_tensors(tensor, gradients))
        return tensor

    return Contest(
        ours, {"flatten, unflatten": theirs}, lambda: agree([flat.grad.to_vector()], [theirs()]), changes=False
    )


@job("manual step")
def manual_step(setting: Setting) -> Contest:
    flat, weights, gradients, size = pair(setting)
    peers = {"_foreach_add_": lambda: torch._foreach_add_(weights, gradients, alpha=-_LR)}
    return Contest(lambda: flat.add_(flat.grad, alpha=-_LR), peers, agreement(flat, weights), 2 * size, size)


@job("manual step, operators")
def operator_step(setting: Setting) -> Contest:
    flat, weights, gradients, _ = pair(setting)

    def ours() -> None:
        flat.__isub__(_LR * flat.grad)

    peers = {"_foreach_mul, sub_": lambda: torch._foreach_sub_(weights, torch._foreach_mul(gradients, _LR))}
    return Contest(ours, peers, agreement(flat, weights))


@job("gradient norm")
def gradient_norm(setting: Setting) -> Contest:
    flat, _, gradients, size = pair(setting)

    def theirs() -> torch.Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))

    return Contest(
        flat.grad.norm,
        {"_foreach_norm": theirs},
        lambda: agree([flat.grad.norm()], [theirs()], 1e-3),
        size,
        changes=False,
    )
