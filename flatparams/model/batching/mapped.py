"""Any other model runs under vmap, where the everyday layers still take their forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...compat.transforms import (
    add_batch_dim,
    close_level,
    leave_level,
    load_batching_rules,
    open_level,
    remove_batch_dim,
    resume_level,
    unwrap_batched,
    vmap_level,
)
from ...compat.trees import tree_map
from ..substitution import Substitution
from .arguments import Arguments
from .forms import FORMS
from .likeness import Likeness

_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
# A batched tensor answers these as a constant would, whatever its members are.
_AUTOGRAD_QUESTIONS = [getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf", "grad")]
_AUTOGRAD_QUESTIONS += [Tensor.requires_grad.__set__]  # type: ignore[attr-defined]
_INTERCEPTED = frozenset((*FORMS, *_AUTOGRAD_QUESTIONS))
_seed = torch.default_generator.initial_seed


class _Unbatchable(Exception):
    """The forward ran under vmap, and did something that vmap does not do for each member."""


@contextmanager
def differentiable_attention() -> Iterator[None]:
    """Batched tensors never say that they require grad, so these paths would keep nothing for backward."""
    cuda, mha = torch.backends.cuda, torch.backends.mha
    switches: list[Any] = [(mha.get_fastpath_enabled, mha.set_fastpath_enabled)]
    if torch.is_grad_enabled():
        switches += [(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp)]
        switches += [(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp)]
    with ExitStack() as stack:
        for enabled, enable in switches:
            stack.callback(enable, enabled())
            enable(False)
        yield


class _Forms(TorchFunctionMode):
    """Like any mode, it also keeps torch's transformer layers off their fused paths, which vmap cannot batch."""

    def __init__(self, level: int, count: int) -> None:
        self.level, self.count = level, count
        self.misled, self.seed = False, _seed()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A forward that seeds its draws means each member to get the same, and vmap gives each its own.
        if _seed() != self.seed or (kwargs and kwargs.get("generator") is not None):
            self.misled = True
        try:
            if function not in _INTERCEPTED:
                return function(*args, **kwargs) if kwargs else function(*args)
            return self._intercepted(function, args, kwargs or {})
        except Exception:
            # The forward may catch it, and go on in a way that only some members would take, or none.
            self.misled = True
            raise

    def _intercepted(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function not in FORMS:
            self.misled |= unwrap_batched(args[0], self.level)[1] is not None
            return function(*args)
        if (
            vmap_level() == self.level
            and (result := self._formed(*FORMS[function], args, kwargs)) is not NotImplemented
        ):
            return result
        with differentiable_attention() if function in _ATTENTION else ExitStack():
            return function(*args, **kwargs)

    def _formed(self, form: Any, varying: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
        level = self.level
        # By identity, since attention projects an input that is given three times only once.
        found = {id(x): unwrap_batched(x, level) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
        deciding = found.values() if varying is None or varying >= len(args) else [found[id(args[varying])]]
        if all(dim is None for _, dim in deciding):
            return NotImplemented
        # Within the level, a random function would add an axis of members once more.
        outer = leave_level()
        try:
            stacks = {
                key: x.expand(self.count, *x.shape) if dim is None else x.movedim(dim, 0) if dim else x
                for key, (x, dim) in found.items()
            }
            get = stacks.get
            result = form(*map(get, map(id, args), args), **{key: get(id(x), x) for key, x in kwargs.items()})
        finally:
            resume_level(outer)
        if type(result) is tuple:
            return add_batch_dim(result[0], 0, level), *result[1:]
        return result if result is NotImplemented else add_batch_dim(result, 0, level)


class Mapped:
    tried, failures = False, frozenset[Any]()

    def __init__(self, model: nn.Module, substitution: Substitution, verdict: Likeness) -> None:
        self.model, self.substitution, self.verdict = model, substitution, verdict

    def accepts(self, arguments: Arguments) -> bool:
        return not self.substitution.reads_globals

    def call(self, stacks: Sequence[Tensor], arguments: Arguments, inputs: Sequence[Tensor]) -> Any:
        # torch.vmap would spend as long on its pytrees as a small model spends on its forward.
        load_batching_rules()
        count, level = arguments.count, open_level(arguments.count, "different")

        def stacked(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return remove_batch_dim(leaf, level, count, 0)
            if leaf is None or isinstance(leaf, (int, float, str)):
                return leaf
            raise _Unbatchable

        try:
            tensors, varying = (list(map(add_batch_dim, each, repeat(0), repeat(level))) for each in (stacks, inputs))
            lead = (tensors, _Forms(level, count), *arguments.given(varying))
            output = self.substitution.call(tensors, self._lead, lead, {})
            outputs = stacked(output) if type(output) is Tensor else tree_map(stacked, output)
        finally:
            close_level()
            stored = self.verdict.undo()
        if stored:
            raise _Unbatchable
        return outputs

    def _lead(self, tensors: Sequence[Tensor], mode: _Forms, args: Any, kwargs: dict[str, Any]) -> Any:
        with mode:
            output = self.model(*args, **kwargs)
        if mode.misled or not self.substitution.stands(tensors):
            raise _Unbatchable
        return output
