"""On FSDP2's shards, rules with axes and stages equal the run on whole tensors."""

import pytest
import torch
import torch.distributed as dist
from meaning import written
from ranks import ranks
from stock import whole
from support import assert_near

import flatparams as fp
from flatparams.execution.routine import Routine
from flatparams.memory.operand import Borrowed

# Three ranks share the rows of these unevenly, and leave the last with none of some.
SHAPES = [(7, 5), (7, 5), (2, 6), (4, 4), (5, 2, 3, 3), (1, 3)]
SOURCES = [
    "r, c = g.square().mean(-1, True), g.square().mean(-2, True);; p -= g * (r * c / r.mean(-2, True)).rsqrt()",
    "p += g.amax(0) + m.amin(1, True) / g.norm();; return (p * p.sum(0)).mean(), m.mean(1).amax(), p.sum(0).norm()",
    "m.lerp_(g / fp.total(g * g), k);; p -= fp.orthogonalize(m.flatten(1)).view_as(p) * fp.total(m.sum(0).abs())",
    "p += (g.transpose(0, 1) * 2).reshape(p.shape) + g.view(-1)[:1] + g.flip(0) + m[0];; m[-1] = k",
    "p += (g.view(-1, p.shape[-1]).sum(0) * m).view(p.shape[-1], -1).sum(1) + g.view(p.shape[-1], -1).mean(0).sum()",
    "p += torch.randn_like(p) * g.std(0, correction=0) + torch.randn(p.shape[-1])",
    "u, s, v = torch.linalg.svd(g, full_matrices=False);; p += u @ v * s.amax();; p[g > 0] -= m[g > 0].mean()",
    "x = g.flatten(1);; p += (x @ x.T @ x).view_as(p);; return g * g.sum(0)",
]


def placed(tensor, *placements):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    if not hasattr(placed, "mesh"):
        placed.mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return distribute_tensor(tensor.clone(), placed.mesh, placements or [Shard(0)], src_data_rank=None)


def check_rules(engine):
    # The other engines take the same scripts, and are slow.
    for source in SOURCES if engine == "auto" else SOURCES[:2]:
        rule = fp.rule(written(source))
        plain = [{str(i): torch.randn(shape, dtype=torch.float64) for i, shape in enumerate(SHAPES)} for _ in range(3)]
        shared = [{name: placed(tensor) for name, tensor in each.items()} for each in plain]
        ours = [fp.Vector(each) for each in shared]
        references = [fp.Vector(each) for each in plain]
        expected = rule(*references, seed=1)
        with fp.engine(engine):
            returned = rule(*ours, seed=1)
        if isinstance(returned, fp.Vector):
            ours, references = [*ours, returned], [*references, expected]
        elif returned:
            assert_near(torch.stack(returned), torch.stack(expected), steps=100)
        for vector, reference in zip(ours, references):
            for name, tensor in whole(vector).items():
                assert_near(tensor, reference[name], steps=100 if "rand" not in source else 10**9)


def preconditioned(p, g, row, column, left):
    row += g.square().sum(1, keepdim=True)
    column += g.square().sum(0, keepdim=True) + row.mean()
    left += g @ g.T + row
    p -= left @ g / (row * column).sqrt()


def check_state(engine):
    for shares in ((True, False, False), (False, True, True)):
        plain = [
            {str(i): torch.rand(shape(*each), dtype=torch.float64) for i, each in enumerate(SHAPES[:4])}
            for shape in (lambda r, c: (r, c),) * 2 + (lambda r, c: (r, 1), lambda r, c: (1, c), lambda r, c: (r, r))
        ]
        shared = [
            {name: placed(tensor) if split else tensor.clone() for name, tensor in each.items()}
            for each, split in zip(plain, (True, True, *shares))
        ]
        with fp.engine(engine):
            Routine(preconditioned, free=[2, 3, 4]).run(tuple(map(Borrowed, shared)), [{}])
        for name in plain[0]:
            preconditioned(*(each[name] for each in plain))
            for ours, reference in zip(shared, plain):
                assert_near(whole(ours)[name], reference[name], steps=10)


def check_refusals():
    from torch.distributed.tensor import Shard

    p = fp.Vector({"w": placed(torch.ones(4, 6), Shard(1))})
    with pytest.raises(ValueError, match=r"'w'.*needs Shard\(0\)"):
        fp.rule(lambda p: p.div_(p.sum(0)).sum())(p)
    p = fp.Vector({"w": placed(torch.ones(4, 4))})
    with pytest.raises(torch.linalg.LinAlgError, match=r"(?s)failed on 'w'.*Nothing was changed"):
        fp.rule(lambda p: p.copy_(p.inverse()).sum())(p)
    assert whole(p)["w"].eq(1).all()
    p = fp.Vector({"a": placed(torch.ones(4, 4)), "b": placed(torch.full((4, 4), torch.nan))})
    with pytest.raises(torch.linalg.LinAlgError, match=r"(?s)failed on 'b'.*Nothing was changed"):
        fp.rule(lambda p: p.copy_(torch.linalg.svd(p).U).sum())(p)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("check", [check_rules, check_state])
def test_shards_equal_the_whole(on, size, check, request):
    engine = request.node.callspec.params["on"]
    if engine == "cuda" or (engine != "cpu" and size == 2):
        pytest.skip("three ranks on a CPU cover it")
    ranks(size).run(check, "auto" if engine == "cpu" else engine)


def test_every_rank_raises_alike():
    ranks(3).run(check_refusals)
