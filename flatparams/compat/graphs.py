"""What an autograd graph will read and reach when it runs. Torch has public names for its edges only."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .lookup import private, required

_SAVED = "_raw_saved_"
_JOB = "step inside backward"
_DispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode", object)
_leaves = required("torch.utils._pytree:tree_leaves", _JOB)
unwatched = required("torch.utils._python_dispatch:_disable_current_modes", _JOB)
# Before a saved tensor could be looked at without unpacking it, what a graph reads has to be watched.
_SAVED_VISIBLE = hasattr(private("torch._C:_autograd.SavedTensor", None), "unpack_hook")
_ONCE = private("contextlib:_GeneratorContextManager", ())


class Graph(NamedTuple):
    leaves: list[Tensor]
    saved: list[tuple[Tensor, Any]]  # each with its node
    kinds: list[type]  # of all nodes, in an order that depends only on the graph's shape
    functions: list[type]  # of the nodes that are written in Python
    recomputes: bool  # some node runs code that may read any tensor, as activation checkpointing does
    nests: bool  # and may run a backward of its own, to leaves that the graph does not show
    foreign: bool  # some node is a Function from outside torch
    sparse: bool  # some leaf will get a sparse gradient
    stores: list[Any]  # the dicts and lists that backward may take from, and a second one would need whole
    repeatable: bool  # no checkpoint has a context that can be entered only once

    @property
    def opaque(self) -> bool:
        """Whether it runs code that may read what no node has saved."""
        return self.recomputes or self.foreign


@functools.lru_cache(maxsize=1024)
def _described(kind: type) -> tuple[bool, bool, bool, tuple[Any, ...]]:
    """Whether such a node is a leaf's, is written in Python and may be sparse, and how to get what it saved."""
    getters = tuple(operator.attrgetter(name) for name in dir(kind) if name.startswith(_SAVED) and _SAVED_VISIBLE)
    return hasattr(kind, "variable"), issubclass(kind, BackwardCFunction), hasattr(kind, "_saved_sparse"), getters


def _from_torch(kind: Any) -> bool:
    """A custom operator's node is torch's class around the user's code."""
    module = getattr(kind, "_forward_cls", kind).__module__
    return module.startswith("torch.") and not module.startswith("torch._library")


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _enclosed(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if isinstance(function, types.FunctionType) else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _contexts(hooks: Iterable[Any]) -> list[Any]:
    """Those in which torch's checkpoints recompute, given their unpack hooks. With `debug=True` each is wrapped."""
    own = (hook for hook in hooks if getattr(hook, "__module__", None) == "torch.utils.checkpoint")
    frames = (_enclosed(_enclosed(hook, "unpack_hook") or hook, "frame") for hook in own)
    return [_enclosed(getattr(frame, "recompute_fn", None), "recompute_context") for frame in frames]


def survey(loss: Tensor) -> Graph:
    leaves, saved, kinds, functions, stores, hooks = [], [], [], [], [], {}
    nests = sparse = False
    nodes: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    for node in nodes:
        kinds.append(kind := type(node))
        is_leaf, in_python, may_be_sparse, getters = _described(kind)  # type: ignore[arg-type]
        if is_leaf:
            leaves.append(node.variable)
            continue
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
        for getter in getters:
            found = getter(node)
            for each in found if type(found) is tuple else (found,):
                if (hook := each.unpack_hook) is not None:
                    hooks[id(hook)] = hook
                elif (tensor := each.data) is not None:
                    saved.append((tensor, node))
        sparse = sparse or (may_be_sparse and node._saved_sparse)
        if in_python:
            functions.append(kind)
            kept = _leaves(vars(node))
            saved += [(each, node) for each in kept if isinstance(each, Tensor)]
            if not _from_torch(kind) or hasattr(node, "run_function"):
                nests = nests or any(map(_is_code, kept))
                stores.append(vars(node))
    contexts = _contexts(hooks.values())
    for context in contexts:  # a selective checkpoint gives each result that it kept only once
        if isinstance(storage := getattr(context, "storage", None), dict):
            stores += [each for each in storage.values() if isinstance(each, (dict, list))]
    repeatable = not any(isinstance(context, _ONCE) for context in contexts)
    recomputes = bool(hooks) or nests or not _SAVED_VISIBLE
    foreign = not all(map(_from_torch, functions))
    return Graph(leaves, saved, kinds, functions, recomputes, nests, foreign, sparse, stores, repeatable)


def is_tracked(saved: Tensor, node: Any, leaf: Tensor) -> bool:
    """Whether `node`, which saved some of the leaf's memory, must run before the leaf gets its gradient."""
    if not isinstance(node, BackwardCFunction) and (saved is leaf or (saved._base is leaf and saved.grad_fn)):
        return True
    return any(getattr(following, "variable", None) is leaf for following, _ in node.next_functions)


class Reads(_DispatchMode):
    """Tells `notice` of each tensor that an operation is given."""

    supports_higher_order_operators = True

    def __init__(self, notice: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.notice = notice

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled layer would be recomputed uncompiled, and save other tensors than it did at first."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, (list, tuple)) else (argument,):
                if isinstance(each, Tensor):
                    self.notice(each)
        return function(*args, **kwargs or {})
