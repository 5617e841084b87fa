import copy
import gc
import weakref

import pytest
import torch
from stock import assert_all_near
from support import bag, give_gradients

import flatparams as fp


def fused(p, g):
    p -= g


@fp.rule(fallback=True)
def looped(p, g):
    p -= g if g.any() else 0


@pytest.mark.parametrize("rule", [fused, looped])
def test_the_clipping_norm_covers_the_groups_that_clip(rule, device):
    model = bag((3,), (4,), (5,), device=device)
    stock = copy.deepcopy(model)
    give_gradients(model, stock)
    groups = [{"params": [p], "max_grad_norm": limit} for p, limit in zip(model, (0.5, None, 0.5))]
    fp.optim.RuleOptimizer(groups, rule).step()
    torch.nn.utils.clip_grad_norm_([stock[0], stock[2]], 0.5)
    torch.optim.SGD(stock.parameters(), lr=1).step()
    assert_all_near(model, stock)


def test_a_deleted_rule_frees_what_it_captured():
    def train():
        model = bag((3,))
        model.rate = 0.5
        give_gradients(model)
        fp.optim.RuleOptimizer(model, lambda p, g: p.sub_(model.rate * g)).step()
        return weakref.ref(model)

    alive = train()
    gc.collect()
    assert alive() is None
