"""Models with every kind of parameter that a flat buffer gets wrong, and plain loops to check them against."""

import torch
from torch import nn


class Zoo(nn.Module):
    """Tied, frozen, empty, 0-d, transposed and channels_last parameters, with buffers of both kinds."""

    def __init__(self, dtype=torch.float32, device="cpu"):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.randn(0, 3))
        self.turned = nn.Parameter(torch.randn(3, 5).T)
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(3)
        self.embed, self.head = nn.Embedding(7, 3), nn.Linear(3, 7)
        self.head.weight = self.embed.weight
        self.norm(torch.randn(4, 3))
        self.to(device, dtype)


def zoo(seed=0, dtype=torch.float32, device="cpu"):
    torch.manual_seed(seed)
    return Zoo(dtype, device)


def overlapping(device="cpu"):
    """Parameters over elements 0-5 and 4-9 of one tensor, and a third that is the first transposed."""
    memory, model = torch.arange(10.0, device=device), nn.Module()
    model.low, model.high = nn.Parameter(memory[:6].view(2, 3)), nn.Parameter(memory[4:])
    model.turned, model.apart = nn.Parameter(model.low.data.T), nn.Parameter(torch.ones(3, device=device))
    return model


def trainable(model):
    """The parameters that flatten takes, detached."""
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def joined(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors.values()])


def weights(vector):
    return {name: vector[name].clone() for name in vector.names}
