"""Imports flatparams as if torch had renamed its private names, and checks the main jobs. test_private.py runs it.

The names come back after the import, since torch's own code would use the new ones.
"""

import copy
import pkgutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch._dynamo  # torch.compiler.disable would load it while the names are gone
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

REPLACEABLE = {
    "torch": "_foreach_zero_",
    "torch._C": "_AutoDispatchBelowAutograd _is_alias_of StorageBase _are_functorch_transforms_active _functorch",
    "torch._C:_autograd": "_profiler_enabled _top_saved_tensors_default_hooks",
    "torch._C:_dynamo.eval_frame": "_FrameExecStrategy",
    "torch.autograd.forward_ad": "_current_level",
    "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    "torch.optim.optimizer": "_global_optimizer_pre_hooks _global_optimizer_post_hooks",
}
IRREPLACEABLE = {
    "torch._C": "DisableTorchFunctionSubclass _construct_storage_from_data_pointer _DisableFuncTorch",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.utils._pytree": "tree_map_only",
}


class Gone:
    """Hides a method that a class inherits from C."""

    def __get__(self, instance, owner):
        raise AttributeError


with pytest.MonkeyPatch.context() as patch:
    for module, names in (*REPLACEABLE.items(), *IRREPLACEABLE.items()):
        for name in names.split():
            patch.delattr(pkgutil.resolve_name(module), name)
    torch.Tensor._is_zerotensor = torch.Tensor._make_subclass = Gone()
    patch.setattr(torch.optim.Optimizer, "__annotations__", {})
    import flatparams as fp

    for name in fp.__all__:
        getattr(fp, name)
    del torch.Tensor._is_zerotensor, torch.Tensor._make_subclass


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def refused(name):
    return pytest.raises(RuntimeError, match=f"flatparams needs torch.*{name}.* Upgrade flatparams")


model, twin, x = network(), network(), torch.randn(5, 3)
flat, start, steps = fp.flatten(model), vector(twin), []
ema = fp.EMA(model, 0.5)
ours, theirs = fp.optim.SGD(model, lr=0.1, ema=ema), torch.optim.SGD(twin.parameters(), lr=0.1)
ours.register_step_post_hook(lambda *_: steps.append(1))
for each, optimizer in ((model, ours), (twin, theirs)):
    each(x).sin().sum().backward()
    optimizer.step()
assert steps == [1]
assert_close(vector(model), vector(twin))
assert_close(ema.weights["2.bias"], (start[-2:] + twin[2].bias.detach()) / 2)
assert_close(flat.call(start.requires_grad_(), x), network()(x))

members = [network(1), network(2)]
ensemble, shares = fp.Ensemble(copy.deepcopy(members)), torch.tensor([0.25, 0.75])
assert_close(ensemble(x), torch.stack([member(x) for member in members]))
mixed = network()
nn.utils.vector_to_parameters(shares @ torch.stack(list(map(vector, members))), mixed.parameters())
(output := ensemble.mixed(shares)(x)).sum().backward()
mixed(x).sum().backward()
assert_close(output, mixed(x))
assert_close(ensemble.members[1][0].weight.grad, 0.75 * mixed[0].weight.grad)
with refused("_DisableFuncTorch"):
    torch.func.grad(lambda shares: ensemble.mixed(shares)(x).sum())(shares)

with refused("DisableTorchFunctionSubclass"):
    flat.tensor.add_(1)
with refused("tree_map_only"):
    fp.update_bn([x], model)
with refused("_construct_storage_from_data_pointer"):
    flat[flat.index({"0.bias": 1, "2.bias": 1})]
assert_close(model.state_dict(), twin.state_dict())

with tempfile.TemporaryDirectory() as folder:
    files = [Path(folder, f"{index}.pt") for index in range(2)]
    for member, file in zip(members, files):
        torch.save(member.state_dict(), file)
    with refused("_rebuild_tensor"):
        fp.checkpoints.average(files, Path(folder, "mean.pt"))
    assert sorted(Path(folder).iterdir()) == files

# The fallbacks that those jobs did not reach, or reached with one answer only.
layers, tensors, transforms = fp.compat.layers, fp.compat.tensors, fp.compat.transforms
assert tensors.is_lazy_zero(torch._efficientzerotensor(3)) and not tensors.is_lazy_zero(x)
assert tensors.is_alias_of(x[1], x) and not tensors.is_alias_of(x.clone(), x)
assert type(tensors.make_subclass(nn.Parameter, x)) is nn.Parameter
tensors.zero_each([x])
assert not x.any()
assert [isinstance(layer, layers.BATCH_NORM) for layer in model] == [False, True, False]
assert transforms.dual_level() < 0 and transforms.saved_tensors_hooks(True) is None
with forward_ad.dual_level(), torch.autograd.graph.save_on_cpu():
    assert transforms.dual_level() >= 0 and transforms.saved_tensors_hooks(True) is not None
seen = []
(y := start * 2).register_hook(lambda gradient: seen.append(transforms.is_batched_gradient(gradient)))
torch.autograd.grad(y, start, torch.ones(2, len(y)), is_grads_batched=True)
assert seen == [True]
