"""Federated averaging (McMahan et al., 2017) of 100 clients, each of which has seen only two of ten classes.

The clients come from a generator that retrains one model, so memory does not grow with their number.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import flatparams as fp

torch.manual_seed(0)
CENTRES = torch.randn(10, 20)


def sample(classes, size):
    labels = classes[torch.randint(len(classes), (size,))]
    return CENTRES[labels] + torch.randn(size, 20), labels


def network():
    return nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 10))


clients = [sample(torch.randperm(10)[:2], size) for size in torch.randint(10, 60, (100,)).tolist()]
test_inputs, test_labels = sample(torch.arange(10), 2000)
server, worker = network(), network()
local = fp.flatten(worker)


def accuracy(model):
    return (model(test_inputs).argmax(1) == test_labels).float().mean().item()


def trained_clients():
    for inputs, labels in clients:
        local.copy_(server)
        for _ in range(3):
            worker.zero_grad()
            cross_entropy(worker(inputs), labels).backward()
            local.add_(local.grad, alpha=-0.5)
        yield worker


for round_number in range(1, 6):
    fp.average(trained_clients(), weights=[len(labels) for _, labels in clients], out=server)
    print(f"round {round_number}: the average scores {accuracy(server):.1%}, the last client {accuracy(worker):.1%}")

assert accuracy(server) > 0.75 and accuracy(server) > accuracy(worker) + 0.2
