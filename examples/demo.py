"""Flattens a pretrained ResNet-18, then updates, restores, edits and averages it, beside the plain loop.

Needs the Hugging Face hub for the pretrained weights, and says so if it has to use random ones.
"""

import copy
import statistics
import time

import timm
import torch

import flatparams as fp

NAME = "resnet18.a1_in1k"


def load():
    try:
        return timm.create_model(NAME, pretrained=True), "pretrained weights"
    except Exception as error:  # each layer between here and the hub has errors of its own
        return timm.create_model(NAME), f"RANDOM weights, since the hub could not be reached ({type(error).__name__})"


def milliseconds(call):
    """The median of 15 calls, after one that compiles the kernel or warms the cache."""
    times = []
    for _ in range(16):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def race(job, ours, plain):
    """Times both, each on its own model, and checks that the models still agree."""
    with torch.no_grad():
        fused, looped = milliseconds(ours), milliseconds(plain)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    print(f"{job:<36}{fused:>9.3f} ms{looped:>9.3f} ms{looped / fused:>8.1f}x")


def tensors(module):
    return list(module.state_dict().values())


torch.manual_seed(0)
model, origin = load()
twin = copy.deepcopy(model.eval())
images, labels = torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))


def loss(module):
    return torch.nn.functional.cross_entropy(module(images), labels)


flat = fp.flatten(model)
print(f"timm/{NAME}, {origin}\n{flat}, {torch.get_num_threads()} threads\n")

# A manual gradient step, and its exact undoing.
for each in (model, twin):
    loss(each).backward()
start, before = flat.snapshot(), loss(model).item()
flat.add_(flat.grad, alpha=-0.1 / flat.grad.norm() ** 2)
after = loss(model).item()
flat.restore(start)
assert after < before == loss(model).item() and all(map(torch.equal, tensors(model), tensors(twin)))
print(f"A gradient step takes the loss from {before:.4f} to {after:.4f}. Restoring brings back every bit.\n")
print(f"{'':<36}{'flatparams':>12}{'plain loop':>12}{'ratio':>9}")

parameters, state = list(twin.parameters()), tensors(twin)
saved = [tensor.clone() for tensor in state]


def plain_step():
    for parameter in parameters:
        parameter.add_(parameter.grad, alpha=-1e-5)


def plain_restore():
    for tensor, kept in zip(state, saved):
        tensor.copy_(kept)


race("gradient step", lambda: flat.add_(flat.grad, alpha=-1e-5), plain_step)
race("restore", lambda: flat.restore(start), plain_restore)

# An edit of ten elements in every parameter.
indices = [torch.unravel_index(torch.randperm(p.numel())[:10], p.shape) for p in parameters]
where = flat.index(dict(zip(flat.names, indices)))
values = 1e-3 * torch.randn(len(where))
pieces = values.split(10)


def edit():
    flat[where] += values


def plain_edit():
    for parameter, index, piece in zip(parameters, indices, pieces):
        parameter.index_put_(index, piece, accumulate=True)


race(f"edit of {len(where)} elements", edit, plain_edit)

# The average of eight variants, BatchNorm statistics included.
variants = [start.clone().perturb_(0.01, seed=seed) for seed in range(8)]
columns = [[variant[name] for variant in variants] for name in twin.state_dict()]


def plain_average():
    for tensor, (first, *rest) in zip(state, columns):
        tensor.copy_(first)
        if tensor.is_floating_point():
            for other in rest:
                tensor += other
            tensor /= 8


race("average of 8 variants", lambda: fp.average(variants, out=model), plain_average)


@fp.rule
def sign_step(p, g, *, lr):
    p -= lr * g.sign()


def plain_sign_step():
    for parameter in parameters:
        parameter -= 1e-5 * parameter.grad.sign()


race("a rule of your own: p -= lr sign(g)", lambda: sign_step(flat, flat.grad, lr=1e-5), plain_sign_step)
report = sign_step.explain(flat, flat.grad, lr=1e-5).splitlines()[1]
assert report.startswith("cpu engine")
print(f"\nThe rule's plan: {report}.")
