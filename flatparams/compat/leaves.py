"""The hooks on parameters, and which backward is running."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .lookup import private

current_backward = private("torch._C:_current_graph_task_id", lambda: 0)
# Each gives None or a dict.
gradient_hooks = operator.attrgetter("_backward_hooks")
accumulation_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
_HARMLESS = ("flatparams.", "torch.distributed.fsdp.", "torch._functorch.")
_own = 0


def hooks_registered() -> int:
    """How many the program has registered, on anything. While this stands, no parameter has gained one."""
    return RemovableHandle.next_id - _own


def hook_nodes(nodes: Iterable[Any], hook: Callable[[Any], None]) -> None:
    """Runs `hook` before each node's backward, and leaves that out of the count."""
    global _own
    for node in nodes:
        node.register_prehook(hook)
        _own += 1


def any_foreign(dicts: Iterable[Any]) -> bool:
    """Whether some hook in these may read any weight or gradient, or count its calls."""
    hooks = (getattr(hook, "func", hook) for each in filter(None, dicts) for hook in each.values())
    return not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS) for hook in hooks)


def have_hooks(leaves: Sequence[Tensor]) -> bool:
    return any_foreign(map(gradient_hooks, leaves)) or any_foreign(map(accumulation_hooks, leaves))


def awaits_gradient(parameter: Tensor) -> bool:
    """Whether a hook other than `backward_step`'s waits for its `.grad`."""
    return any_foreign([accumulation_hooks(parameter)])
