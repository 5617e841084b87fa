"""`fp.each`: a value for each member, as an input or as a hyperparameter."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(left: Any, right: Any, count: int) -> Each:
        sides = (side.require(count).tolist() if isinstance(side, Each) else [side] * count for side in (left, right))
        return Each(map(function, *sides))

    return lambda self, other: apply(self, other, len(self)), lambda self, other: apply(other, self, len(self))


class Each:
    """What `fp.each` returns. Arithmetic goes member by member, which is how schedulers scale it."""

    __array_ufunc__ = None

    def __init__(self, values: Any) -> None:
        self.values: Any = values if isinstance(values, Tensor) else tuple(values)

    def require(self, count: int) -> Each:
        if len(self.values) != count:
            raise ValueError(
                f"fp.each has {len(self.values)} values, and there are {count} members. Give one for each."
            )
        return self

    def tolist(self) -> list[Any]:
        return self.values.tolist() if isinstance(self.values, Tensor) else list(self.values)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __getitem__(self, member: int) -> Any:
        return self.values[operator.index(member)]

    def __repr__(self) -> str:
        return f"fp.each({self.values if isinstance(self.values, Tensor) else list(self.values)!r})"

    def __format__(self, spec: str) -> str:
        return f"fp.each([{', '.join(format(value, spec) for value in self.tolist())}])" if spec else repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Each) and self.tolist() == other.tolist()

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "fp.each has a value for each member, and one number is needed here. It is for the inputs of an Ensemble "
            "and for an fp.optim optimizer on ens.stacked, under a scheduler that only does arithmetic on it."
        )

    __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)


def each(values: Tensor | Iterable[Any]) -> Each:
    """Gives member k `values[k]`, in a call of an Ensemble or as a hyperparameter of an optimizer on `ens.stacked`.

    >>> ens = fp.Ensemble([torch.nn.Linear(1, 1, bias=False) for _ in range(2)])
    >>> _ = ens.tensor.fill_(2)
    >>> ens(fp.each(torch.tensor([[1.0], [10.0]]))).tolist()
    [[2.0], [20.0]]
    >>> fp.each([1.0, 3.0]) * 0.5
    fp.each([0.5, 1.5])
    """
    if isinstance(values, Tensor):
        if values.ndim:
            return Each(values)
    elif isinstance(values, np.ndarray) and values.ndim == 1:
        return Each(values.tolist())
    elif isinstance(values, Iterable) and not isinstance(values, (str, bytes, Mapping, set, frozenset)):
        return Each(values)
    found = "a 0-d tensor" if isinstance(values, Tensor) else f"a {type(values).__name__}"
    raise TypeError(f"fp.each takes a list, or a tensor whose first axis runs over the members; got {found}.")


torch.serialization.add_safe_globals([Each])
