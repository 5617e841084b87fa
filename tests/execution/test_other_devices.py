"""Devices that this machine lacks, as far as they can be imitated."""

import pytest
import torch
from support import assert_near, bag, give_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import DLDeviceType

import flatparams as fp
from flatparams.execution import engines
from flatparams.kernels import eager
from flatparams.kernels.cuda import engine as cuda
from flatparams.memory.layout import dlpack_device

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("hip", "capability", "engine", "code"),
    [
        (None, (9, 0), "cuda", DLDeviceType.kDLCUDA),
        (None, (7, 0), "cuda", DLDeviceType.kDLCUDA),
        (None, (6, 0), "eager", DLDeviceType.kDLCUDA),
        ("7.0", (9, 4), "eager", DLDeviceType.kDLROCM),
    ],
)
def test_a_gpu_that_triton_cannot_serve_takes_the_eager_engine(hip, capability, engine, code, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cuda, "available", lambda: True)
    assert (engines.choose(GPU, [torch.float32]), dlpack_device(GPU)) == (engine, code)


class NoWideElements(TorchDispatchMode):
    """Tensors as long as the parameters stand for those on a device without float64."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.numel() >= 100 for tensor in tensors):
            assert torch.float64 not in [tensor.dtype for tensor in tensors], function
        return result


def test_a_device_without_float64_is_never_given_one(monkeypatch):
    def work():
        torch.manual_seed(0)
        models = [bag((10, 10), (200,)) for _ in range(3)]
        give_gradients(*models)
        flat = fp.flatten(models[0])
        fp.optim.LAMB(flat, max_grad_norm=0.5, ema=fp.EMA(flat)).step()
        merged = [fp.merge(models[1:], "slerp"), fp.merge(models[1:], base=flat), fp.average(models, [1, 2, 3])]
        return torch.cat([flat.norms(), flat.norm()[None], flat.dot(flat.grad)[None], *(m.to_vector() for m in merged)])

    expected = work()
    monkeypatch.setattr(eager, "widest_float", lambda device: torch.float32)
    with fp.engine("eager"), NoWideElements():
        actual = work()
    assert_near(actual, expected, steps=4)
