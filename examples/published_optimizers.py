"""Seven published optimizers, each written as a rule, and each fitting a small regression."""

import math

import torch

import flatparams as fp


def adan(p, g, m, v, n, previous, *, lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0, step):
    """Adan (Xie et al., 2022): Nesterov momentum, from the change in the gradient."""
    b1, b2, b3 = betas
    change = g - previous if step > 1 else torch.zeros_like(g)
    m.lerp_(g, 1 - b1)
    v.lerp_(change, 1 - b2)
    n.lerp_((g + b2 * change) ** 2, 1 - b3)
    direction = m / (1 - b1**step) + b2 * v / (1 - b2**step)
    p -= lr * direction / ((n / (1 - b3**step)).sqrt() + eps)
    p /= 1 + lr * weight_decay
    previous.copy_(g)


def adopt(p, g, m, v, *, lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, step):
    """ADOPT (Taniguchi et al., 2024): normalises by the earlier second moment, before momentum."""
    if step == 1:
        v.copy_(g * g)
        return
    limit = (step - 1) ** 0.25
    m.lerp_((g / v.sqrt().clamp(min=eps)).clamp(-limit, limit), 1 - betas[0])
    p -= lr * m
    v.lerp_(g * g, 1 - betas[1])


def adabelief(p, g, m, s, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, step):
    """AdaBelief (Zhuang et al., 2020): Adam, with the gradient's variance in place of its mean square."""
    m.lerp_(g, 1 - betas[0])
    s.lerp_((g - m) ** 2, 1 - betas[1]).add_(eps)
    p -= lr * (m / (1 - betas[0] ** step)) / ((s / (1 - betas[1] ** step)).sqrt() + eps)


def madgrad(p, g, s, v, start, *, lr=1e-2, momentum=0.9, eps=1e-6, step):
    """MADGRAD (Defazio and Jelassi, 2021): dual averaging with a cube root, and a moving average of the iterates."""
    if step == 1:
        start.copy_(p)
    weight = lr * math.sqrt(step)
    s += weight * g
    v += weight * g * g
    p.lerp_(start - s / (v ** (1 / 3) + eps), 1 - momentum)


def lars(p, g, velocity, *, lr=1.0, momentum=0.9, weight_decay=5e-4, trust=1e-3):
    """LARS (You et al., 2017): each layer's step is in proportion to the norm of its weights."""
    p_norm, g_norm = p.norm(), g.norm()
    local = torch.where((p_norm > 0) & (g_norm > 0), trust * p_norm / (g_norm + weight_decay * p_norm), 1.0)
    velocity.mul_(momentum).add_(local * (g + weight_decay * p))
    p -= lr * velocity


def cautious_adamw(p, g, m, v, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, step):
    """Cautious AdamW (Liang et al., 2024): moves only where the momentum agrees with the gradient."""
    m.lerp_(g, 1 - betas[0])
    v.lerp_(g * g, 1 - betas[1])
    update = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
    agrees = (update * g > 0).to(g.dtype)
    p *= 1 - lr * weight_decay
    p -= lr * update * agrees / agrees.mean().clamp(min=1e-3)


def schedule_free_adamw(
    y, g, z, v, weights: fp.PerParameter, peak: fp.PerParameter, *,
    lr=2.5e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, warmup=1, step,
):  # fmt: skip
    """Schedule-free AdamW (Defazio et al., 2024). The model holds y, between the iterate z and its average x."""
    if step == 1:
        z.copy_(y)
    x = y.lerp(z, 1 - 1 / betas[0])
    rate = lr * min(1, step / warmup)
    v.lerp_(g * g, 1 - betas[1])
    z -= rate * (g / ((v / (1 - betas[1] ** step)).sqrt() + eps) + weight_decay * y)
    # Each iterate counts with the square of the highest rate so far.
    weights += peak.clamp_(min=rate) ** 2
    y.copy_(z.lerp(x.lerp(z, torch.where(weights > 0, peak**2 / weights, 0.0)), betas[0]))


def move_to_average(model, optimizer):
    """Gives the model schedule-free AdamW's x, which is the point to evaluate."""
    iterates = [optimizer.state[p]["z"] for p in model.parameters()]
    fp.flatten(model).lerp_(iterates, 1 - 1 / optimizer.defaults["betas"][0])


def main():
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    targets = inputs @ torch.randn(8, 2) + 1
    rates = {adan: 0.1, adopt: 0.1, adabelief: 0.1, madgrad: 0.1, lars: 10, cautious_adamw: 0.1, schedule_free_adamw: 1}
    for rule, lr in rates.items():
        model = torch.nn.Linear(8, 2)
        optimizer = fp.optim.RuleOptimizer(model, rule, lr=lr)

        def loss(model=model):
            return torch.nn.functional.mse_loss(model(inputs), targets)

        first = loss().item()
        for _ in range(300):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        if rule is schedule_free_adamw:
            move_to_average(model, optimizer)
        print(f"{rule.__name__:20} loss {first:.2f} -> {loss().item():.1e}")
        assert loss() < first / 100


if __name__ == "__main__":
    main()
