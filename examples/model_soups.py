"""Uniform, greedy and learned soups (Wortsman et al., 2022) of six fine-tunes of a pretrained ResNet-18.

Needs the Hugging Face hub. The task is to tell the direction of stripes under noise. The last run is given wrong
labels, which harms the uniform soup. The greedy and the learned soup leave it out, and beat the typical good run.
"""

import copy
import math
import statistics

import timm
import torch
from torch.nn.functional import cross_entropy

import flatparams as fp

torch.manual_seed(0)
CLASSES = 6


def stripes(count, mistake=0):
    labels = torch.randint(CLASSES, (count,))
    angle, axis = (labels * math.pi / CLASSES).view(-1, 1, 1, 1), torch.arange(32.0)
    distance = angle.cos() * axis + angle.sin() * axis[:, None]
    waves = torch.sin((0.5 + 0.5 * torch.rand_like(angle)) * distance + math.tau * torch.rand_like(angle))
    return waves + 1.5 * torch.randn(count, 3, 32, 32), (labels + mistake) % CLASSES


def train(function, optimizer, batches):
    for images, labels in batches:
        optimizer.zero_grad()
        cross_entropy(function(images), labels).backward()
        optimizer.step()


def fine_tuned(start, lr, mistake=0):
    model = copy.deepcopy(start)
    train(model, fp.optim.AdamW(model, lr=lr), (stripes(16, mistake) for _ in range(16)))
    return model.requires_grad_(False)


@torch.no_grad()
def loss(model, data):
    images, labels = data
    return cross_entropy(model(images), labels).item()


# Soups need a common start, so the new head is trained first. BatchNorm keeps its pretrained statistics.
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=CLASSES).eval()
train(model, fp.optim.AdamW(model.fc, lr=1e-2), (stripes(32) for _ in range(12)))
runs = [fine_tuned(model, lr) for lr in (3e-4, 4e-4, 5e-4, 6e-4, 7e-4)] + [fine_tuned(model, 5e-4, mistake=1)]
validation, test = stripes(128), stripes(256)

greedy = fp.greedy_soup(runs, lambda candidate: -loss(candidate, validation))

# One share for each run, learned on the validation set by backpropagating through the average.
ens = fp.Ensemble(runs)
logits = torch.zeros(len(ens), requires_grad=True)
train(lambda images: ens.mixed(logits.softmax(0))(images), torch.optim.Adam([logits], lr=0.5), [validation] * 12)
shares = logits.softmax(0).detach()

losses = {f"run {index}": loss(run, test) for index, run in enumerate(runs)}
for name, weights in {"uniform": ens.average(), "greedy": greedy.weights, "learned": ens.average(shares)}.items():
    model.load_state_dict(weights.state_dict())
    losses[name] = loss(model, test)
for name, value in losses.items():
    print(f"{name:>8}: test loss {value:.3f}")
print(f"The greedy soup kept runs {greedy.kept}; the learned shares are {[round(s, 2) for s in shares.tolist()]}.")

assert 5 not in greedy.kept and shares[5] < 0.05
typical = statistics.median(losses[f"run {index}"] for index in range(5))
assert max(losses["greedy"], losses["learned"]) < min(losses["uniform"], typical)
