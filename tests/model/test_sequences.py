"""Random sequences of operations and model surgery, on a flattened model and on a plain twin."""

import copy

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import assert_same, state_of
from torch import nn
from zoo import joined, overlapping, trainable, zoo

import flatparams as fp

# Weights stay small integers, which every dtype holds exactly, so the twins must agree bit for bit.
NUMBERS = st.integers(-2, 2)
GLOBS = st.sampled_from(["*", "conv.*", "*.bias", "head.weight", "turned"])
SURGERY = {
    "double": lambda m: m.conv.double(),
    "bfloat16": lambda m: m.norm.bfloat16(),
    "float": lambda m: (m.conv.float(), m.norm.float()),
    "contiguous": lambda m: m.conv.to(memory_format=torch.contiguous_format),
    "channels_last": lambda m: m.conv.to(memory_format=torch.channels_last),
    "assign": lambda m: m.conv.load_state_dict(state_of(m.conv), assign=True),
    "data": lambda m: setattr(m.turned, "data", m.turned.data.clone()),
    "layer": lambda m: setattr(m, "norm", copy.deepcopy(m.norm)),
    "buffer": lambda m: setattr(m.norm, "running_mean", m.norm.running_mean + 1),
    "share_memory": lambda m: m.conv.share_memory(),
    "zero_grad": lambda m: m.zero_grad(),
    "zero_grad in place": lambda m: m.zero_grad(set_to_none=False),
}


def integers(like, seed):
    return torch.randint(-2, 3, like.shape, generator=torch.Generator().manual_seed(seed)).to(like)


class Twins(RuleBasedStateMachine):
    @initialize(align=st.sampled_from([0, 32]))
    def start(self, align):
        self.model, self.twin, self.align = zoo(), zoo(), align
        for model in (self.model, self.twin):
            model.shared = overlapping()
            for seed, tensor in enumerate(model.state_dict().values()):
                tensor.copy_(integers(tensor, seed))
        self.flat = fp.flatten(self.model, align=align)
        self.where = self.flat.index({"conv.weight": (1, 1), "turned": (2, [0, 2]), "norm.bias": 1})
        self.saved = None

    def update(self, function, names=None):
        """The twin's loop. It reads everything first, and the first name of shared memory wins."""
        tensors = {name: tensor for name, tensor in trainable(self.twin).items() if names is None or name in names}
        for name, value in reversed([(name, function(name, tensor.clone())) for name, tensor in tensors.items()]):
            tensors[name].copy_(value)

    @rule(glob=GLOBS, number=NUMBERS, method=st.sampled_from(["add_", "sub_", "mul_", "fill_", "clamp_"]))
    def with_a_number(self, glob, number, method):
        part = getattr(self.flat.select(glob), method)(number)
        self.update(lambda _, tensor: getattr(tensor, method)(number), part.names)

    @rule(
        seed=st.integers(0, 9),
        method=st.sampled_from(["add_", "mul_", "copy_"]),
        kind=st.sampled_from([dict, fp.Vector, joined, lambda other: list(other.values())]),
    )
    def with_an_operand(self, seed, method, kind):
        other = {name: integers(tensor, seed) for name, tensor in trainable(self.twin).items()}
        getattr(self.flat, method)(kind(other))
        self.update(lambda name, tensor: getattr(tensor, method)(other[name]))

    @rule(number=NUMBERS)
    def operators(self, number):
        self.flat.copy_(number - self.flat * (self.flat > 0))
        self.update(lambda _, tensor: number - tensor * (tensor > 0))

    @rule(number=NUMBERS)
    def through_the_tensors(self, number):
        if fp.flatten(self.model, align=self.align) is self.flat and not self.model.conv.bias.is_shared():
            for tensor in self.flat.tensors:
                tensor *= number
            self.update(lambda _, tensor: tensor * number)

    @rule(number=NUMBERS, name=st.sampled_from(["conv.weight", "head.weight", "shared.high", "norm.bias"]))
    def by_name(self, number, name):
        self.flat[name][1] += number
        self.twin.get_parameter(name).data[1] += number

    @rule(number=NUMBERS)
    def by_index(self, number):
        self.flat[self.where] += number
        self.twin.conv.weight.data[1, 1] += number
        self.twin.turned.data[2, [0, 2]] += number
        self.twin.norm.bias.data[1] += number

    @rule(
        name=st.sampled_from(["scale", "turned", "conv.weight", "head.weight", "norm.weight"]), seed=st.integers(0, 9)
    )
    def backward(self, name, seed):
        for model in (self.model, self.twin):
            parameter = model.get_parameter(name)
            (parameter * integers(parameter, seed)).sum().backward()

    @rule(packed=st.booleans())
    def step(self, packed):
        if packed:
            assert self.flat.grad.tensors
        self.flat.sub_(self.flat.grad)
        gradients = {name: p.grad for name, p in self.twin.named_parameters() if p.grad is not None}
        self.update(lambda name, tensor: tensor - gradients.get(name, 0))

    @rule(reuse=st.booleans())
    def snapshot(self, reuse):
        self.saved = self.flat.snapshot(out=self.saved[0] if reuse and self.saved else None), state_of(self.twin)

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.flat.restore(self.saved[0])
        self.twin.load_state_dict(self.saved[1])

    @rule(surgery=st.sampled_from(["double", "layer", "data"]))
    def preserved(self, surgery):
        with self.flat.preserved():
            self.flat.add_(1)
            self.surgery(surgery)
            self.model.norm.running_var += 1

    @rule(name=st.sampled_from(list(SURGERY)))
    def surgery(self, name):
        for model in (self.model, self.twin):
            SURGERY[name](model)

    @rule()
    def release(self):
        self.flat.release()

    @invariant()
    def agree(self):
        assert_same(self.model, self.twin)
        for parameter in (*self.model.parameters(), *self.twin.parameters()):
            parameter.data.clamp_(-8, 8)

    def teardown(self):
        if hasattr(self, "flat"):
            assert_same(self.flat.to_vector(), joined(trainable(self.twin)))
            assert all(type(parameter) is nn.Parameter for parameter in self.model.parameters())


TestTwins = Twins.TestCase
