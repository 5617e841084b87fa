"""Every job as pytest-benchmark cases: `pytest bench --benchmark-enable -m ""`.

With timing disabled and on the smallest model, as in `make test`, this checks that both sides of each job agree.
"""

import pytest

from bench.harness import jobs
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
