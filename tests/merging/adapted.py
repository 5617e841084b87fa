"""Tiny models with peft's adapters on an embedding, a linear layer and convolutions."""

import pytest
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.point = nn.Embedding(9, 6), nn.Conv2d(6, 7, 3), nn.Conv2d(7, 6, 1)
        self.square, self.wide, self.head = nn.Linear(6, 6), nn.Linear(6, 11), nn.Linear(11, 2)


LAYERS = ["embed", "conv", "point", "square", "wide"]


def base_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Net()


def adapted(base=None, **config):
    """As if trained: all that is trainable is random."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 2, "target_modules": LAYERS} | config)
    model = peft.get_peft_model(base or base_model(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    return model


def updates(model):
    """Each adapted layer's, by peft's own arithmetic."""
    layers = ((name, each) for name, each in model.base_model.model.named_modules() if hasattr(each, "lora_A"))
    return {name: layer.get_delta_weight("default").detach().double() for name, layer in layers}


def best(update, rank):
    left, sizes, right = torch.linalg.svd(update.flatten(1), full_matrices=False)
    return ((left[:, :rank] * sizes[:rank]) @ right[:rank]).view(update.shape)


def assert_close(actual, expected):
    """Products of float32 factors, of order 1."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)
