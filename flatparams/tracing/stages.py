"""Calls a torch function that has no kernel. Meta tensors show what it gives: views, or the results of a stage."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.ir import OTHER
from ..kernels.maps import Map
from ..kernels.ops import MEMBER
from ..kernels.stages import Device, Form, Function, Input, Scalar, Stage, listed, mapped
from . import windows
from .errors import FALLBACK, Unfusable
from .numbers import Number
from .values import Value, as_value, current, takes_all, typed


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


FACTORIES = _names("""
    tensor as_tensor zeros ones empty full eye arange linspace logspace tril_indices triu_indices
    hann_window hamming_window bartlett_window blackman_window kaiser_window fft_fftfreq fft_rfftfreq
""")
_RANDOM = _names("""
    normal uniform bernoulli multinomial poisson exponential cauchy geometric binomial standard_gamma dirichlet rrelu
    lowrank lobpcg
""")
# They depend on where a tensor lies, or on autograd.
_IMPURE = _names("as_strided set resize resize_as backward requires_grad share_memory register_hook")
# Their integers name axes, so the view is the same for every parameter of a pattern.
_AXES_ONLY = _names("t T mT H mH adjoint transpose swapaxes swapdims permute movedim moveaxis squeeze unsqueeze")
_RESHAPING = _names("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_")
# They take a batch of matrices as they take one.
_ON_MATRICES = _names("""
    matmul svd inverse matrix_exp matrix_power tril triu linalg_eigh linalg_eigvalsh linalg_qr linalg_svd linalg_svdvals
    linalg_inv linalg_pinv linalg_cholesky linalg_det linalg_matrix_exp linalg_matrix_power
""")
# Given this argument, they write in place, though their names do not say so.
_WRITES_WITH = {
    **dict.fromkeys(["batch_norm", "instance_norm", "native_batch_norm"], (1, "running_mean")),
    "embedding": (3, "max_norm"),
    "embedding_bag": (3, "max_norm"),
    "fused_moving_avg_obs_fake_quant": (3, "running_min"),
}
_META = torch.device("meta")


def is_random(name: str) -> bool:
    return "rand" in name or name.rstrip("_").endswith(_RANDOM) or "dropout" in name or "gumbel" in name


def apply(stage: Stage, inputs: Sequence[Value]) -> list[Value]:
    sizes = current.trace.sizes
    sizes.reordered = True
    for shape, _ in (*stage.inputs, *stage.outputs):
        sizes.product(shape)
    nodes = windows.staged(stage, [value.node for value in inputs])
    return [Value.of_shape(node, dtype, shape) for node, (shape, dtype) in zip(nodes, stage.outputs)]


def prepared(
    name: str, function: Callable[..., Any], args: Any, kwargs: Any, batches: bool
) -> tuple[Function, list[Value], dict[int, Any]]:
    """The function with stand-ins for its arguments, its tensors, and the present values of its scalars."""
    recorder, inputs, scalars = current.trace.recorder, list[Value](), {}

    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, (Value, Tensor)):
            value = as_value(leaf)
            inputs.append(value if leaf is value else typed(value.node, leaf.dtype, False, tuple(leaf.shape) or None))
            return Input(len(inputs) - 1)
        if isinstance(leaf, Number):
            # An integer may be an axis or a size, and so may any number that a factory gets.
            if type(leaf.value) is not float or name in FACTORIES:
                return leaf.concrete()
            recorder.guard("type({}) is float", leaf)
            index = recorder.scalar(leaf).attr
            scalars[index] = leaf.value
            return Scalar(index)
        if isinstance(leaf, torch.device):
            return Device()
        if callable(leaf) or isinstance(leaf, (np.ndarray, torch.Generator)):
            raise Unfusable(f"passes a {type(leaf).__name__} to {name}", FALLBACK)
        return leaf

    if name in FACTORIES or "device" in kwargs:
        kwargs = {**kwargs, "device": _META}
    if name in FACTORIES:
        recorder.fixed(torch.get_default_dtype)
    arguments = mapped((args, kwargs), stand_in)
    as_dtype = name == "view" and any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    if (as_dtype or name.startswith("nextafter")) and inputs[0].stored != inputs[0].dtype:
        current.trace.reads_bits = True
    if any(value.node.axes & MEMBER for value in inputs):
        raise Unfusable(f"uses {name} on a stack", FALLBACK)
    return Function(name, function, arguments, repr(arguments), batches), inputs, scalars


def _forms(tensors: Sequence[Any]) -> tuple[Form, ...]:
    return tuple(Form(each.sizes if isinstance(each, Value) else tuple(each.shape), each.dtype) for each in tensors)


def known(name: str, function: Callable[..., Any], args: Any, outputs: Sequence[Form], batches: bool) -> list[Value]:
    """A stage whose results' shapes the caller knows, so that it holds for a whole pattern."""
    call, inputs, _ = prepared(name, function, args, {}, batches)
    return apply(Stage(call, _forms(inputs), tuple(outputs)), inputs)


def _example(value: Value, sample: int | None = None) -> Tensor:
    """A meta tensor that lies as the value does, or a real one of zeros (0), ones (1) or many values (2)."""
    count, map = value.seen()
    if sample is None:
        return torch.empty(count, dtype=value.dtype, device=_META).as_strided(*map)
    varied = torch.arange(count, dtype=torch.float64, device="cpu").square().sin().abs()
    numbers = (
        torch.full_like(varied, sample) if sample < 2 else varied if value.dtype.is_floating_point else varied > 0.5
    )
    return numbers.to(value.dtype).as_strided(*map)


@functools.cache
def _in_place(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def on_a_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = target.clone()
        function(copy, *args, **kwargs)
        return copy

    return on_a_copy


@functools.cache
def _named(name: str, method: bool) -> Callable[..., Any]:
    found = getattr(Tensor if method else torch, name, None) or getattr(torch, name)
    return found if callable(found) else operator.attrgetter(name)


def _keeps_pattern(name: str, args: Sequence[Any]) -> bool:
    if name != "getitem":
        return name in _AXES_ONLY
    items = args[1] if type(args[1]) is tuple else [args[1]]
    return all(item is None or takes_all(item) for item in items)


def _is_dense(returned: Any) -> bool:
    items = returned if isinstance(returned, (tuple, list)) else [returned]
    return bool(items) and all(isinstance(item, Tensor) and item.layout is torch.strided for item in items)


def _on_samples(call: Function, inputs: Sequence[Value], scalars: dict[int, Any]) -> tuple[list[Tensor], Any] | None:
    """For a function that cannot take meta tensors. None unless it gives the same forms whatever the values."""
    runs = []
    for sample in range(3):
        tensors = [_example(value, sample) for value in inputs]
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runs.append((tensors, call.once(tensors, scalars, torch.device("cpu"))))
        if runs and not _is_dense(runs[-1][1]):
            return runs[-1]
    return runs[0] if len(runs) > 1 and len({_forms(listed(returned)) for _, returned in runs}) == 1 else None


def _tried(call: Function, inputs: Sequence[Value], scalars: dict[int, Any]) -> tuple[list[Tensor], Any]:
    """Examples of the inputs, and what the function gives for them."""
    tensors = list(map(_example, inputs))
    # Meta functions import modules on their first call, and none of that is the rule's doing.
    watching = sys.gettrace()
    sys.settrace(None)
    try:
        run = tensors, call.once(tensors, scalars, _META)
    except Exception as error:
        reason = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
        if call.name == "getitem" and any(tensor.dtype == torch.bool for tensor in tensors[1:]):
            problem = "indexes a tensor by a mask, which gives each parameter another number of elements"
            raise Unfusable(problem, f"Choose with torch.where(mask, a, b) instead. {FALLBACK}") from None
        if (found := _on_samples(call, inputs, scalars)) is None:
            if isinstance(error, NotImplementedError) or "meta" in reason.lower():
                reason = "what it gives depends on the values"
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
            problem = f"uses {call.name}, which cannot be traced on shapes {shapes} ({reason})"
            raise Unfusable(problem, FALLBACK) from None
        run = found
    finally:
        sys.settrace(watching)
    if not _is_dense(run[1]):
        known = "A rule knows a tensor's shape, dtype and device, but not its values or how it lies in memory."
        raise Unfusable(f"uses {call.name}, which does not give dense tensors", f"{known} {FALLBACK}")
    return run


def call(name: str, function: Callable[..., Any] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Without a `function`, it is the method or the attribute of that name."""
    sizes = current.trace.sizes
    if is_random(name) or name.rstrip("_") in _IMPURE:
        raise Unfusable(f"uses {name}, which does not fuse", f"docs/rules.md lists what does. {FALLBACK}")
    position, keyword = _WRITES_WITH.get(name, (len(args), ""))
    if (args[position] if position < len(args) else kwargs.get(keyword)) is not None:
        raise Unfusable(f"uses {name} with {keyword}, which writes to an argument", FALLBACK)
    if name in _RESHAPING:
        return args[0].become(call(name[:-1], None, args, kwargs))
    function = function or _named(name, bool(args) and isinstance(args[0], Value))
    if name.endswith("_"):
        function = _in_place(function)
    elif name == "mm" and all(len(as_value(each).sizes) == 2 for each in args):
        name, function = "matmul", torch.matmul
    made, inputs, scalars = prepared(name, function, args, kwargs, False)
    if not _keeps_pattern(name, args):
        sizes.pin()
    tensors, returned = _tried(made, inputs, scalars)
    outputs = listed(returned)
    axes = {tensor.ndim for tensor in tensors}
    if name in _ON_MATRICES and len(axes) == 1 and axes.pop() >= 2:
        made = Function(name, function, made.arguments, made.spelling, True)

    results, staged = [], list[Value]()
    for index, output in enumerate(outputs):
        storage = output.untyped_storage()
        source = next((value for value, each in zip(inputs, tensors) if each.untyped_storage() is storage), None)
        plain = not (
            output.is_conj()
            or output.is_neg()
            or (source is not None and source.node.type == OTHER and not output.ndim)
        )
        # Which view a sample gives may depend on its values, as with an index that is a tensor.
        if source is not None and output.dtype == source.dtype and plain and output.is_meta:
            sizes.reordered = True
            results.append(source.through(Map(tuple(output.shape), output.stride(), int(output.storage_offset()))))
            continue
        if current.trace.falls_back:
            current.trace.captures.refuse_handler()
        sizes.pin()
        staged = staged or apply(Stage(made, _forms(inputs), _forms(outputs)), inputs)
        results.append(staged[index] if source is None else source.view_or_copy(staged[index]))
    return results[0] if isinstance(returned, Tensor) else type(returned)(results)
