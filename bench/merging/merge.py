"""Task arithmetic, TIES, DARE and SLERP."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn

import flatparams as fp

from ..agreement import same_update
from ..harness import Contest, flat_of, job
from ..models import Setting, trainable

_WEIGHTS = (1.0, 0.5, 0.75)
_DENSITY = 0.2


def _family(setting: Setting, count: int) -> list[nn.Module]:
    """A base, and fine-tunes of it."""
    models = [setting.model() for _ in range(count + 1)]
    for seed, model in enumerate(models[1:]):
        flat_of(model, setting).perturb_(0.1, seed=seed)
    return models


def _merge(setting: Setting, method: str, peer: str) -> Contest:
    from peft.utils import merge_utils

    (base, *sources), out = _family(setting, len(_WEIGHTS)), setting.model()
    rows, merged = list(zip(*(trainable(model) for model in (base, *sources)))), []
    weights = torch.tensor(_WEIGHTS, device=setting.device, dtype=setting.dtype)
    options = {} if method == "task_arithmetic" else {"density": _DENSITY}
    combine = functools.partial(getattr(merge_utils, peer), weights=weights, **options)

    @torch.no_grad()
    def theirs() -> None:
        merged[:] = [start + combine([tune - start for tune in tunes]) for start, *tunes in rows]

    # A few changes tie at a tensor's threshold, and either side may keep any of those. Under other random masks, or
    # with the many ties of 16 bits, only the size of the change can agree.
    random = "dare" in method or (method == "ties" and setting.dtype != torch.float32)
    tolerance = 0.05 if random else 0.01 if method == "ties" else 1e-5
    check = same_update(trainable(out).copy, merged.copy, tolerance=tolerance, random=random)
    size = sum(tensor.nbytes for tensor in trainable(out))
    return Contest(
        lambda: fp.merge(sources, method, base=base, weights=_WEIGHTS, out=out, **options),
        {f"peft {peer}": theirs},
        check,
        size * (1 + len(sources)) * (2 if method == "ties" else 1),
        size,
        in_place=False,
    )


job("merge of 3: TIES", targets=10)(functools.partial(_merge, method="ties", peer="ties"))
job("merge of 3: task arithmetic")(functools.partial(_merge, method="task_arithmetic", peer="task_arithmetic"))
job("merge of 3: DARE")(functools.partial(_merge, method="dare", peer="dare_linear"))
job("merge of 3: DARE-TIES")(functools.partial(_merge, method="dare_ties", peer="dare_ties"))


def _slerp(a: Tensor, b: Tensor, t: float, out: Tensor) -> None:
    x, y = a.flatten(), b.flatten()
    dot, x_squared, y_squared = (u.dot(v).item() for u, v in ((x, y), (x, x), (y, y)))
    length = math.sqrt(x_squared * y_squared)
    if abs(dot) >= 0.9995 * length:
        torch.lerp(a, b, t, out=out)
    else:
        angle = math.acos(dot / length)
        first, second = (math.sin(share * angle) / math.sin(angle) for share in (1 - t, t))
        torch.mul(a, first, out=out).add_(b, alpha=second)


@job("merge of 2: SLERP")
def slerp(setting: Setting) -> Contest:
    sources, out = _family(setting, 1), setting.model()
    merged = [torch.empty_like(tensor) for tensor in trainable(out)]
    rows = list(zip(*map(trainable, sources), merged))

    @torch.no_grad()
    def theirs() -> None:
        for a, b, result in rows:
            _slerp(a, b, 0.3, result)

    size = sum(tensor.nbytes for tensor in merged)
    return Contest(
        lambda: fp.merge(sources, "slerp", t=0.3, out=out),
        {"a loop": theirs},
        same_update(trainable(out).copy, merged.copy, tolerance=1e-4),
        4 * size,
        size,
        in_place=False,
    )
