"""Every job as pytest-benchmark cases: `pytest bench --benchmark-enable -m ""`.

With timing disabled and on the smallest model, as in `make test`, this checks that both sides of each job agree.
"""

import pytest
import torch

from bench.agreement import same_update
from bench.harness import HEADLINE, jobs
from bench.models import Setting

CASES = [
    pytest.param(job, model, id=f"{name}-{model}", marks=[] if model == "mlp" else [pytest.mark.slow])
    for name, job in jobs().items()
    for model in job.models
]


@pytest.mark.parametrize("side", ["ours", pytest.param("peer", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("job", "model"), CASES)
def test_job(benchmark, job, model, side):
    contest = job.build(Setting(model))
    for call in (contest.ours, *contest.peers.values()):
        call()
    contest.check()
    benchmark.group = f"{job.name}: {model}"
    benchmark(contest.ours if side == "ours" else next(iter(contest.peers.values())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name, job in jobs().items() if "mlp" in job.models])
def test_doing_nothing_does_not_agree(name, dtype):
    contest = jobs()[name].build(Setting("mlp", dtype=dtype))
    for call in contest.peers.values():
        call()
    if contest.changes:
        with pytest.raises(AssertionError, match="differ|sides have run"):
            contest.check()
    contest.ours()
    contest.check()


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HEADLINE)
def test_the_headline_peers_keep_their_state_as_we_do(name, compile):
    contest = jobs()[name].build(Setting("mlp", compile=compile))
    for call in (contest.ours, *contest.peers.values()) * 3:
        call()
    contest.check()


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("mine", "peers", "message"), [(0.5, 1, "differ"), (2, 1, "differ"), (1e-7, 1e-7, "larger")])
def test_a_step_of_another_size_or_within_rounding_is_refused(mine, peers, message, dtype, random):
    ours, theirs = torch.ones(2, 100, dtype=dtype)
    check = same_update(lambda: [ours], lambda: [theirs], random=random)
    ours += mine
    theirs += peers
    with pytest.raises(AssertionError, match=message):
        check()
