"""What only a GPU shows: launches, waiting, streams, devices, threads and graphs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near, assert_same, bag, convnet, give_gradients

import flatparams as fp

pytestmark = pytest.mark.cuda

SHAPES = [(3,), (), (70, 70), (4096,), (5, 3, 2, 2)]
BUSY_CYCLES = 1_000_000_000  # about half a second


def kernels_of(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [name for name in names if not name.startswith(("Memcpy", "Memset"))]


def calls_on(model):
    flat = fp.flatten(model)
    give_gradients(model)
    other, snapshot, ema = flat.clone(), flat.snapshot(), fp.EMA(model)
    return {
        "add_": lambda: flat.add_(flat.grad, alpha=-0.1),
        "lerp_": lambda: flat.lerp_(other, 0.1),
        "perturb_": lambda: flat.perturb_(0.1, seed=1),
        "snapshot": lambda: flat.snapshot(out=snapshot),
        "restore": lambda: flat.restore(snapshot),
        "average": lambda: fp.average([flat, other], out=flat),
        "EMA": ema.update,
        "AdamW with an EMA": fp.optim.AdamW(model, ema=fp.EMA(model)).step,
    }


def test_an_elementwise_call_is_one_launch():
    for name, call in calls_on(bag(*SHAPES * 50, device="cuda")).items():
        assert kernels_of(call) == ["run_pass"], name


@pytest.mark.parametrize("repeats", [1, 600], ids=["small frame", "frame of several copies"])
def test_the_host_does_not_wait(repeats):
    model = bag(*SHAPES * repeats, device="cuda")
    calls = calls_on(model) | {"norm": fp.flatten(model).norm, "LAMB": fp.optim.LAMB(model, max_grad_norm=1.0).step}
    for call in [*calls.values()] * 2:
        call()
    moved = [torch.ones_like(parameter) for parameter in model]
    for parameter, gradient in zip(model, moved):
        parameter.grad = gradient
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    for name, call in calls.items():
        call()
        assert not busy.query(), name


def test_queued_steps_keep_their_own_numbers_and_pointers():
    model = bag(*SHAPES * 600, device="cuda")
    flat = fp.flatten(model).zero_()
    gradients = [[torch.full_like(parameter, value) for parameter in model] for value in (1, 10, 100)]
    for busy in (0, BUSY_CYCLES):
        torch.cuda._sleep(busy)
        for alpha, each in zip((1, 2, 3), gradients):
            for parameter, gradient in zip(model, each):
                parameter.grad = gradient
            flat.add_(flat.grad, alpha=alpha)
    assert flat.to_vector().unique().tolist() == [2 * 321]


def test_a_call_runs_in_order_on_the_current_stream():
    flats, streams = (
        [fp.flatten(bag(*SHAPES, device="cuda")) for _ in range(2)],
        [torch.cuda.Stream() for _ in range(2)],
    )
    sums = []
    for busy in (0, BUSY_CYCLES // 10):
        for value, (flat, stream) in enumerate(zip(flats, streams), 1):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(busy)
                flat.tensor.fill_(value)
                sums.append(flat.mul_(value).sum())
    torch.cuda.synchronize()
    assert [total.item() for total in sums] == [flats[0].numel(), 4 * flats[0].numel()] * 2


def test_threads_share_a_plan_and_need_no_context_of_their_own():
    flats = [fp.flatten(bag(*SHAPES, device="cuda")).zero_().add_(0.0) for _ in range(4)]

    def count(index):
        return [flats[index].add_(index + 1.0).norms(1)[1] for _ in range(200)]

    with ThreadPoolExecutor(4) as pool:
        for index, seen in enumerate(pool.map(count, range(4))):
            assert torch.stack(seen).tolist() == [(index + 1) * step for step in range(1, 201)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_current_device_need_not_be_the_tensors():
    model = bag(*SHAPES, device="cuda:1").append(torch.randn(9, device="cuda:0"))
    expected = torch.cat([2 * parameter.detach().flatten().cpu() for parameter in model])
    flat = fp.flatten(model).mul_(2)
    assert_same(flat.to_vector(), expected)
    assert_near(flat.norm(), expected.double().norm())
    assert torch.cuda.current_device() == 0


def test_a_total_spans_the_host_and_the_gpu():
    model = bag(*SHAPES, device="cuda").append(torch.randn(9))
    before = torch.cat([parameter.detach().flatten().cpu() for parameter in model]).double()
    fp.rule(lambda x: x.div_(fp.total(x * x).sqrt()).sum())(flat := fp.flatten(model))
    assert_near(flat.to_vector(), before / before.norm())


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "LAMB"])
def test_a_captured_step_replays_as_the_steps_themselves(name):
    models = [convnet().cuda()]
    models.append(copy.deepcopy(models[0]))
    give_gradients(*models)
    rate = torch.tensor(0.01, device="cuda")
    captured = getattr(fp.optim, name)(models[0], lr=rate, max_grad_norm=1.0, capturable=True)
    plain = getattr(fp.optim, name)(models[1], lr=0.01, max_grad_norm=1.0)
    captured.step()
    plain.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for step in range(5):
        rate.fill_(0.01 / (step + 1))
        plain.param_groups[0]["lr"] = 0.01 / (step + 1)
        # Ordinary calls on the same plan must leave the graph's frame alone.
        graph.replay() if step != 2 else captured.step()
        plain.step()
    assert_near(*(fp.flatten(model).to_vector() for model in models), steps=6)
    assert [state["step"].item() for state in captured.state.values()] == [6] * 6


def test_a_step_whose_count_is_on_the_host_refuses_capture():
    model = bag(*SHAPES, device="cuda")
    give_gradients(model)
    optimizer = fp.optim.AdamW(model)
    optimizer.step()
    with pytest.raises(RuntimeError, match="capturable=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
