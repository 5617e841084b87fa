import gc
import weakref

import pytest
import torch
from support import bag

import flatparams as fp
from flatparams.memory.pool import LARGE


@pytest.fixture
def flat():
    return fp.flatten(bag((LARGE // 4,), (5,))).fill_(1)


def test_a_temporary_takes_the_memory_of_the_last_one(flat):
    flat.grad.fill_(1)
    addresses = set()
    for _ in range(10):
        addresses.add((2 * flat.grad + 1).tensor.data_ptr())
        flat -= 0.5 * flat.grad
    assert len(addresses) <= 2
    assert flat.to_vector().unique().tolist() == [-4]


@pytest.mark.parametrize(
    "keep",
    [
        lambda vector: vector["0"],
        lambda vector: vector.tensor[:7],
        lambda vector: vector.select("0"),
        lambda vector: torch.from_numpy(vector["0"].numpy()),
        lambda vector: torch.nn.Parameter(vector.state_dict()["0"]),
    ],
)
def test_memory_is_not_reused_while_anything_refers_to_it(flat, keep):
    kept = keep(flat * 7)
    for _ in range(5):
        assert flat.zeros_like().sum() == 0 and (flat * 3).sum() == 3 * flat.numel()
    assert (kept.to_vector() if isinstance(kept, fp.Vector) else kept).unique().tolist() == [7]


def test_idle_memory_is_bounded_and_goes_with_its_owner_or_release():
    vector, flat = fp.Vector(bag((LARGE // 4,))), fp.flatten(bag((LARGE // 4,)))
    blocks = []
    for owner in (vector, flat):
        assert len([owner.clone() for _ in range(8)]) == 8
        blocks += map(weakref.ref, owner._weights.pool.idle)
    assert len(blocks) == 6
    flat.release()
    del vector
    gc.collect()
    assert [block() for block in blocks] == [None] * 6


def test_a_result_made_in_inference_mode_is_an_ordinary_tensor(flat):
    with torch.inference_mode():
        doubled = flat * 2
    assert not doubled.add_(1).tensor.is_inference()
