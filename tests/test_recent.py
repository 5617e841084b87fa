import pytest
import torch
from support import bytecodes

import flatparams as fp
from flatparams.recent import Recent


@pytest.mark.parametrize(("size", "kept"), [(1, "d"), (2, "cd"), (9, "abcd")])
def test_the_keys_that_were_set_last_stay(size, kept):
    cache = Recent(size)
    for key in "abcd":
        cache[key] = key.upper()
    assert list(cache.items()) == [(key, key.upper()) for key in kept]


@pytest.mark.parametrize(("keys", "kept"), [(3, 3), (100, 100), (1000, 2)])
def test_it_grows_to_hold_a_loop_up_to_its_limit(keys, kept):
    cache = Recent(2)
    for key in [*range(keys)] * 4:
        if key not in cache:
            cache[key] = key
    assert len(cache) == kept


def test_a_stream_of_new_keys_beside_a_steady_one_does_not_make_it_grow():
    cache = Recent(4)
    for key in (key for new in range(1000) for key in ("steady", new) if key not in cache):
        cache[key] = key
    assert len(cache) == 4


def test_many_optimizers_in_turn_step_as_cheaply_as_one():
    def optimizer(name):
        weight = torch.ones(2, requires_grad=True)
        weight.grad = torch.ones(2)
        return fp.optim.AdamW([(name, weight)])

    def cost(optimizers):
        for each in optimizers * 4:
            each.step()
        return bytecodes(lambda: list(map(fp.optim.AdamW.step, optimizers))) // len(optimizers)

    assert cost([optimizer(f"layer{index}") for index in range(80)]) <= cost([optimizer("alone")])
