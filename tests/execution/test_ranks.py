import itertools
import math
import mmap
import multiprocessing
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, INTERPRETED, assert_same, bag, convnet

import flatparams as fp
from flatparams.execution import ranks
from flatparams.execution.routine import Routine
from flatparams.memory.operand import Borrowed

SIZES = [0, 1, 63, 2049] if INTERPRETED else [0, 1, 63, 513, 4095, 32769, 70_001]
DISTRIBUTIONS = {
    "normal": torch.randn,
    "few values": lambda size: torch.randn(size).round(),
    "constant": lambda size: torch.full((size,), -2.0),
    "ascending": lambda size: torch.linspace(-1, 1, size),
    "half zeros": lambda size: torch.randn(size).relu(),
    "periodic": lambda size: (torch.arange(size) % 64).float(),
    "all scales": lambda size: torch.randn(size) * torch.exp2(torch.randint(-150, 128, (size,))),
    "special": lambda size: torch.tensor([math.nan, -math.nan, math.inf, -math.inf, -0.0, 1e-7])[
        torch.randint(6, (size,))
    ],
}


def vector_of(tensors):
    return fp.Vector({str(index): tensor for index, tensor in enumerate(tensors)})


@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in FLOATS), FLOATS], ids=str)
def test_every_dtype_against_a_sort(on, dtypes):
    vector = vector_of(torch.randn(size).to(on, dtypes[index % len(dtypes)]) for index, size in enumerate(SIZES))
    ordered = vector.to_vector().double().sort().values
    for k in [700] if INTERPRETED else [1, 2, 700, len(ordered) // 2, len(ordered)]:
        found = vector.kthvalue(k)
        assert found.dtype == (torch.float64 if torch.float64 in dtypes else torch.float32)
        assert found.shape == () and found.device.type == on and found == ordered[k - 1]


def test_special_values(on):
    values = torch.tensor([-math.inf, -1e-40, 0, 1e-40, math.inf, -math.nan], device=on)
    vector = vector_of([values.flip(0)])
    assert_same(torch.stack([vector.kthvalue(k) for k in range(1, 7)]), values)
    assert vector.kthvalue(3, magnitude=True) == values[3] and vector.kthvalue(6, magnitude=True) == math.inf


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@given(st.lists(st.sampled_from(SIZES), max_size=3), st.floats(0, 1), st.sampled_from(FLOATS), st.booleans())
def test_any_distribution_against_torch(device, distribution, sizes, share, dtype, magnitude):
    vector = vector_of(DISTRIBUTIONS[distribution](size).to(device, dtype) for size in [5, *sizes])
    values, k = vector.to_vector().cpu().double(), max(1, round(share * vector.numel()))
    values = values.abs().nan_to_num(math.inf, math.inf) if magnitude else values
    assert_same(vector.kthvalue(k, magnitude=magnitude).double(), values.kthvalue(k).values)


def test_every_rank_including_those_that_the_first_sample_misses():
    # About one sample in a thousand misses, so some of these take a second.
    values = torch.arange(5000.0)
    operand = Borrowed({"values": values})
    for k in range(1, 5001):
        values.copy_(torch.randperm(5000))
        assert ranks.kthvalue(operand, k) == k - 1


def test_every_float16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    vector, ordered = vector_of([values]), values.float().sort().values
    for k in range(1, len(values), 257):
        assert_same(vector.kthvalue(k), ordered[k - 1])


def test_strided_tensors_missing_gradients_and_buffers(on):
    model = convnet().to(on, memory_format=torch.channels_last)
    model[1].running_var.fill_(-100)
    flat = fp.flatten(model)
    model[0].weight.grad = torch.randn(4, 3, 3, 6, device=on)[..., ::2]
    for vector in (flat.snapshot(), flat.grad, flat.select("*.bias")):
        k = vector.numel() // 5
        assert vector.kthvalue(k) == vector.to_vector().kthvalue(k).values


def test_a_cut_among_ties_in_a_later_task(on):
    values = torch.ones(17_000, device=on)
    limit, last, _ = ranks.cut_whole(Borrowed({"a": values[1:40], "b": values[41:]}), 16_900)
    assert limit.values == 1 and last.values.tolist() == [[16_899], [16_899 - 39]]


def test_a_cut_among_ties_at_a_position_that_float32_cannot_hold():
    weights = fp.Vector({"w": torch.ones(2**24 + 10, dtype=torch.bfloat16)})
    assert fp.prune_(weights, (2**24 + 2) / (2**24 + 10)).sum() == 8


@pytest.mark.slow
def test_ranks_and_positions_beyond_two_to_the_32():
    # Pages that are only read all map to one page of zeros, so this takes no memory.
    size = 2**32 + 1000
    values = torch.frombuffer(mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    values[0], values[-1] = 2, -1
    operand = Borrowed({"values": values})
    assert [ranks.kthvalue(operand, k) for k in (1, size - 1, size)] == [-1, 0, 2]
    count = Routine(lambda x, *, cut: ranks.beyond(x, *cut).sum())
    assert count.run((operand,), [{"cut": ranks.cut_whole(operand, size - 500)}]) == 500


@pytest.mark.parametrize("k", [0, -1, 7])
def test_a_rank_out_of_range_is_refused(k):
    with pytest.raises(ValueError, match="counts from 1, and there are 6"):
        fp.flatten(bag((2, 3))).kthvalue(k)


def test_booleans_are_refused():
    with pytest.raises(TypeError, match="'0' is torch.bool"):
        (fp.flatten(bag(3)) > 0).kthvalue(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    vector = vector_of([torch.randn(300_000)])
    expected = vector.kthvalue(1000).item()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(vector.kthvalue(1000).item() != expected), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0


@pytest.mark.skipif(INTERPRETED, reason="compiles")
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("stored", "base", "bits"), [("tl.int16", "tl.int16", 32), ("tl.float16", None, 64)])
def test_the_gpu_kernels_compile_with_wide_loads(stored, base, bits, ties):
    pytest.importorskip("triton")
    from flatparams.kernels.cuda import engine, radix

    types = f"tl.float{bits}", f"tl.uint{bits}"
    counting = radix.source("count_digits", stored, base, *types, bool(base), ties, radix.TILE)
    assert "ld.global.v4" in engine.machine_code(counting, 90).asm["ptx"]
    assert "st.global" in engine.machine_code(radix.source("narrow", *types, ties), 90).asm["ptx"]


@pytest.mark.parametrize("failing_read", [2, 9, 13])
def test_an_error_in_reading_a_piece_reaches_the_caller(failing_read):
    values, reads = torch.randn(200_000), itertools.count()

    def read(member, piece):
        if next(reads) == failing_read:
            raise KeyboardInterrupt
        return values[piece] * (member is None)

    with pytest.raises(KeyboardInterrupt):
        ranks.cut_pieces(read, [slice(at, at + 50_000) for at in range(0, 200_000, 50_000)], 1, 0.2)
