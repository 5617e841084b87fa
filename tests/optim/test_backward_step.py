"""`backward_step` against backward, step and zero_grad on a copy of the model."""

import collections
import contextlib
import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from arrivals import live_shares
from optimizing import every_case
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flatparams as fp
from flatparams.optim import trimming

pytestmark = pytest.mark.filterwarnings("error:backward_step")
KEEPS = "keeps all gradients"
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def on_each_device(device):
    Net.device = device


def batch():
    return torch.randn(6, 8, device=Net.device)


class Net(nn.Module):
    device = "cpu"

    def __init__(self, reentrant=None, extras=False, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.first, self.last = nn.Linear(8, 8, bias), nn.Linear(8, 8, bias)
        more = (lambda: [nn.BatchNorm1d(8), nn.Dropout(0.3)]) if extras else list
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8, bias), *more(), nn.Tanh()) for _ in range(4))
        self.to(self.device)

    def call(self, function, x):
        return function(x) if self.reentrant is None else checkpoint(function, x, use_reentrant=self.reentrant)

    def forward(self, x, order=range(4)):
        x = self.first(x.to(self.first.weight.dtype))
        for index in order:
            x = x + self.call(self.blocks[index], x)
        return self.last(x).float().square().mean()


def three_calls(optimizer, loss, scaler=None):
    (scaler.scale(loss) if scaler else loss).backward()
    scaler.step(optimizer) if scaler else optimizer.step()
    optimizer.zero_grad()


def one_call(optimizer, loss, scaler=None):
    optimizer.backward_step(loss, scaler=scaler)


def adamw(**options):
    return lambda model: fp.optim.AdamW(model, lr=0.05, **options)


def plain_loss(model, x, step):
    return model(x)


def tensors(model, optimizer):
    found = {"model": model.state_dict(), "state": optimizer.state_dict()["state"], "skipped": optimizer.skipped}
    found["gradients"] = [parameter.grad for parameter in model.parameters()]
    found["random"] = torch.get_rng_state(), batch()
    return found | {"emas": [(ema.state_dict()["weights"], ema.calls) for ema in optimizer._emas]}


def compare(model, make, loss=plain_loss, steps=3, exact=True, after=lambda optimizer: None, scaler=lambda: None):
    """Returns the most gradients that backward_step had at once in its last step, as a share of the model."""
    results, before = [], copy.deepcopy(model.to(Net.device).state_dict())
    for take, each in ((three_calls, copy.deepcopy(model)), (one_call, model)):
        optimizer, scaling, seen = make(each), scaler(), []
        torch.manual_seed(1)
        for step in range(steps):
            value = loss(each, batch(), step)
            with live_shares() as live:
                take(optimizer, value, scaling)
            if scaling:
                scaling.update()
                seen.append(scaling.get_scale())
            seen.append(after(optimizer))
        results.append(tensors(each, optimizer) | {"seen": seen})
    # A norm that is summed by buckets differs in its last bit.
    torch.testing.assert_close(*results, **{"rtol": 0, "atol": 0} if exact else {"rtol": 2e-5, "atol": 2e-6})
    assert any(not torch.equal(before[name], value) for name, value in model.state_dict().items())
    return max(live, default=1)


def unchanged_by(model, optimizer, error, match, loss=None):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=match):
        optimizer.backward_step(model(batch()) if loss is None else loss)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@every_case
def test_every_optimizer(name, options):
    make = lambda model: getattr(fp.optim, name)(model, **options)  # noqa: E731
    assert compare(Net(bias=False), make, exact=not options.get("max_grad_norm")) < 0.2


@pytest.mark.parametrize("name", ["Adafactor", "AdamWScheduleFree", "MuonAdamW"])
def test_published_optimizers(name):
    def make(model):
        optimizer = getattr(fp.optim, name)(model)
        getattr(optimizer, "train", list)()
        return optimizer

    assert compare(Net(), make, after=lambda optimizer: optimizer.param_groups[0].get("k", 0)) < 0.2


def test_8_bit_state():
    model = Net().bfloat16()
    model.blocks[1] = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8)).bfloat16()
    assert compare(model, adamw(state_dtype=torch.int8)) < 0.6


@pytest.mark.parametrize("flatten", [False, True])
def test_groups_and_small_tensors_in_one_bucket(flatten):
    def make(model):
        given = fp.flatten(model) if flatten else model
        return fp.optim.AdamW(given, lr={"blocks.1.*": 0.2, "*": 0.05}, weight_decay={"*.bias": 0, "*": 0.5})

    model = Net()
    model.large = nn.Parameter(torch.ones(20_000))
    assert compare(model, make, lambda model, x, _: model.large.mean() * model(x)) < 1


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.bfloat16}])
def test_stochastic_rounding_takes_the_same_bits(options):
    assert compare(Net().bfloat16(), adamw(**options)) < 0.2


def test_tied_weights():
    model = Net()
    model.last.weight = model.first.weight
    assert compare(model, adamw()) < 0.25


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_parameters_that_get_no_gradient(reentrant, options):
    orders = [(0, 1), (2, 1), (), (0, 1, 2), (1, 2), (0, 1)]
    model = Net(reentrant)
    model.last.bias.requires_grad_(False)
    loss = lambda model, x, step: model(x, orders[step])  # noqa: E731
    assert compare(model, adamw(weight_decay=0.5, **options), loss, len(orders), exact=not options) < 0.25


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_gradients_from_earlier_calls(reentrant, options):
    def loss(model, x, step):
        if step != 1:
            model(2 * x, (0, 3)).backward()
        return model(x, (0, 1, 2))

    compare(Net(reentrant), adamw(**options), loss, exact=not options)


@both_checkpoints
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_checkpointing_with_dropout_and_batch_norm(reentrant, options):
    make = lambda model: fp.optim.SGD(model, lr=0.1, momentum=0.9, **options)  # noqa: E731
    assert compare(Net(reentrant, extras=True), make, exact=not options) < 0.2


@both_checkpoints
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_a_layer_in_two_checkpoints(reentrant, options):
    orders = [(0, 1, 2), (0, 1, 0, 2), (0, 1, 0, 2)]
    loss = lambda model, x, step: model(x, orders[step])  # noqa: E731
    assert compare(Net(reentrant), adamw(**options), loss, exact=not options) < 0.45


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}])
def test_selective_checkpointing(options):
    def call(function, x):
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
        return checkpoint(function, x, use_reentrant=False, context_fn=lambda: contexts)

    model = Net(extras=True)
    model.call = call
    assert compare(model, adamw(**options)) < 0.25


def test_a_checkpoint_whose_context_is_entered_once():
    once, model = contextlib.contextmanager(lambda: (yield)), Net()
    model.call = lambda function, x: checkpoint(function, x, use_reentrant=False, context_fn=lambda: (once(), once()))
    with pytest.warns(UserWarning, match="entered only once"):
        compare(model, adamw())


@pytest.mark.parametrize("in_place", [False, True])
def test_the_buffers_of_a_compiled_layer_in_a_checkpoint(in_place):
    compiled = torch.compile(lambda layer, x: layer(x), backend="eager")

    def loss(model, x, step):
        layer, x = model.blocks[0], model.first(x)
        if in_place and not step:
            layer.compile(backend="eager")
        return model.last(model.call(layer if in_place else lambda x: compiled(layer, x), x)).square().mean()

    compare(Net(False, extras=True), adamw(max_grad_norm=1e9), loss)


def test_other_live_modules_are_left_alone():
    others = [nn.LazyBatchNorm1d(), nn.BatchNorm1d(2, device="meta"), nn.Module.__new__(nn.Module), nn.Module()]
    others[-1].register_buffer("sparse", torch.eye(2).to_sparse())
    others[-1].register_buffer("packed", torch.empty(2, dtype=torch.float4_e2m1fn_x2))
    with torch.inference_mode():
        others.append(nn.BatchNorm1d(2))
    compare(Net(False, extras=True), adamw())


def test_a_function_that_lets_go_of_what_it_kept():
    class Freeing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * vars(ctx).pop("slope")

    compare(Net(), adamw(max_grad_norm=1e9), lambda model, x, _: Freeing.apply(model(x)))


def test_tensors_are_freed_without_a_collection():
    model = Net()
    optimizer = adamw(max_grad_norm=1)(model)
    gc.disable()
    try:
        for _ in range(2):
            x = batch()
            optimizer.backward_step(model(x))
            reference = weakref.ref(x)
            del x
            assert reference() is None
    finally:
        gc.enable()


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.weight = layer[0]
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.T, None


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, weight: x @ weight.detach(),
        lambda x, weight: x @ weight.data.T,
        lambda x, weight: x * weight.data[3],
        lambda x, weight: Stashing.apply(x, [weight]),
    ],
)
def test_a_weight_that_backward_reads_after_its_gradient(reentrant, use):
    def loss(model, x, step):
        x = model.blocks[3](x)
        return model(model.call(lambda x: use(x, model.last.weight).sin(), x) if step else x, (0, 1))

    assert compare(Net(reentrant), adamw(), loss) < 0.45


def test_a_hidden_change_of_graph_is_reported_and_learned():
    model = Net(True)
    optimizer = adamw()(model)
    optimizer.backward_step(model(batch(), (0, 1)))
    with pytest.raises(RuntimeError, match=r"partial.*came back to 'blocks\.1\.0"):
        optimizer.backward_step(model(batch(), (1, 1)))
    assert all(parameter.grad is None for parameter in model.parameters())
    optimizer.backward_step(model(batch(), (1, 1)))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_other_leaves_get_their_gradient_once(reentrant):
    def make(model):
        return fp.optim.AdamW([*model.first.parameters(), *model.blocks[1].parameters()], max_grad_norm=0.1)

    model, inputs = Net(reentrant), batch().requires_grad_()
    twin, optimizer = copy.deepcopy(model), make(model)
    expected = torch.autograd.grad(Net()(inputs), inputs)[0]
    twin(inputs.detach()).backward()
    model.last.bias.grad = torch.ones(8, device=Net.device)
    optimizer.backward_step(model(inputs))
    torch.testing.assert_close(inputs.grad, expected)
    torch.testing.assert_close(model.blocks[2][0].weight.grad, twin.blocks[2][0].weight.grad)
    torch.testing.assert_close(model.last.bias.grad, twin.last.bias.grad + 1)


@pytest.mark.parametrize("limit", [0.05, 100.0, {"blocks.*": 0.05, "*": None}])
def test_clipping_and_grad_norm(limit):
    assert (
        compare(
            Net(extras=True),
            lambda model: fp.optim.SGD(model, lr=1, max_grad_norm=limit),
            exact=False,
            after=lambda each: each.grad_norm,
        )
        < 0.2
    )


def test_grad_norm_without_clipping_and_after_a_plain_step():
    model = Net()
    optimizer = adamw()(model)
    for take in (one_call, one_call, three_calls, one_call):
        loss = model(batch())
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        take(optimizer, loss)
        torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.get_total_norm(gradients))


def test_a_plain_step_clips_by_its_own_norm_afterwards():
    model, twin = Net(), Net()
    optimizers = adamw(max_grad_norm=0.1)(model), adamw(max_grad_norm=0.1)(twin)
    for take in (one_call, three_calls, one_call, three_calls):
        x = batch()
        take(optimizers[0], model(x))
        three_calls(optimizers[1], twin(x))
        torch.testing.assert_close(optimizers[0].grad_norm, optimizers[1].grad_norm)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("capturable", [False, True])
def test_skip_nonfinite(capturable):
    def loss(model, x, step):
        """The gradient that is not finite comes last."""
        return model(x) + (model.first.bias * 0).sqrt().sum() if step == 1 else model(x)

    def make(model):
        return fp.optim.AdamW(model, skip_nonfinite=True, capturable=capturable, ema=fp.EMA(model, 0.5))

    assert compare(Net(), make, loss) < 0.2


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_autocast_with_a_scaler(options):
    def loss(model, x, step):
        with torch.autocast(Net.device, torch.float16):
            return model(x)

    def make(model):
        return fp.optim.AdamW(model, ema=fp.EMA(model, 0.5), **options)

    # The first steps overflow.
    scaler = lambda: torch.amp.GradScaler(Net.device, 2.0**22, backoff_factor=1 / 16, growth_interval=2)  # noqa: E731
    assert compare(Net(), make, loss, 6, exact=not options, scaler=scaler) < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_averages(dtype):
    def make(model):
        return fp.optim.AdamW(model, lr=0.05, ema=[fp.EMA(model, 0.5), fp.SWA(model, every=2)])

    assert compare(Net(extras=True).to(dtype), make, lambda model, x, step: model(x, range(step + 1)), 4) < 0.2


def test_nothing_is_stepped_inside_applied():
    model = Net()
    ema = fp.EMA(model, 0.5)
    optimizer = fp.optim.AdamW(model, ema=ema)
    with ema.applied():
        unchanged_by(model, optimizer, RuntimeError, "applied")


@pytest.mark.filterwarnings("error")
def test_a_scheduler_sees_one_step():
    def make(model):
        optimizer = adamw()(model)
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    assert compare(Net(), make, after=lambda optimizer: optimizer.scheduler.step()) < 0.2


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_a_hook_that_changes_gradients_gets_them(options):
    def make(model):
        optimizer = fp.optim.SGD(model, lr=0.1, **options)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.02))
        return optimizer

    with pytest.warns(UserWarning, match=KEEPS):
        compare(Net(), make, scaler=lambda: torch.amp.GradScaler(Net.device))


def test_a_hook_after_the_step_gets_the_gradients():
    def make(model):
        optimizer = adamw()(model)
        optimizer.seen = []
        optimizer.register_step_post_hook(lambda *_: optimizer.seen.append(model.last.bias.grad + 0))
        return optimizer

    with pytest.warns(UserWarning, match=KEEPS):
        compare(Net(), make, after=lambda optimizer: list(optimizer.seen))


HOOKS = {
    "activation": lambda model, x, hook: x.register_hook(hook),
    "node": lambda model, x, hook: x.grad_fn.register_hook(lambda inputs, _: hook(inputs[0]) is None or None),
    "before a node": lambda model, x, hook: x.grad_fn.register_prehook(lambda outputs: (hook(outputs[0]),)),
    "module": lambda model, x, hook: model.first.register_full_backward_hook(lambda _, g, __: (hook(g[0]),)),
    "weight": lambda model, x, hook: model.first.weight.register_hook(hook),
    "accumulated": lambda model, x, hook: model.first.bias.register_post_accumulate_grad_hook(
        lambda p: setattr(p, "grad", hook(p.grad))
    ),
}


@pytest.mark.parametrize("where", HOOKS)
@pytest.mark.parametrize(("start", "limit", "reentrant"), [(0, 0.1, None), (2, None, None), (2, 0.1, True)])
def test_a_backward_hook_runs_once_and_sees_the_weights_as_they_were(where, start, limit, reentrant):
    def loss(model, x, step):
        def hook(gradient):
            model.calls.add_(1)
            return gradient * model.last.weight.detach().sum() + torch.randn_like(gradient)

        x = model.blocks[3](x)
        if step == start:
            HOOKS[where](model, x, hook)
            gc.collect(step // 2)  # which makes the hook older, and harder to find
        return model(x, (0, 1))

    model = Net(reentrant)
    model.register_buffer("calls", torch.zeros(()))
    with pytest.warns(UserWarning, match="a backward hook"):
        compare(model, adamw(max_grad_norm=limit), loss, exact=not limit)
    assert model.calls == (3 - start if where in ("module", "weight", "accumulated") else 1)


def test_the_search_for_hooks_runs_no_code_of_other_objects():
    class Lazy(collections.OrderedDict):
        __len__ = __reversed__ = values = pytest.fail

    model, _lazy = Net(), Lazy({0: abs})
    model.first.register_forward_hook(lambda *_: None)
    adamw()(model).backward_step(model(batch()))


def test_hooks_that_backward_does_not_run_cost_no_memory():
    other = Net()

    def loss(model, x, step):
        model.first.register_forward_hook(lambda *_: None)
        other.first.weight.register_hook(print)
        removed = model.last.weight.register_hook(print)
        x = model.blocks[3](x)
        if step == 0:
            x.register_hook(torch.neg)
        removed.remove()
        return model(x, (0, 1))

    with pytest.warns(UserWarning, match="a backward hook"):
        assert compare(Net(), adamw(), loss) < 0.2


@pytest.mark.parametrize("where", ["module", "weight"])
def test_a_hook_that_a_reentrant_checkpoint_hides_is_refused(where):
    model = Net(True)
    layer = model.blocks[1][0]
    layer.register_full_backward_hook(lambda *_: None) if where == "module" else layer.weight.register_hook(abs)
    unchanged_by(model, adamw()(model.first), RuntimeError, "reentrant checkpoint in it has a backward hook")


@pytest.mark.parametrize(("limit", "reentrant"), [(0.1, None), (None, False), (None, True), (0.1, True)])
def test_retained_gradients(limit, reentrant):
    def loss(model, x, step):
        x = model.blocks[3](x)
        model.kept[:] = [x] if step else []
        for each in model.kept:
            each.retain_grad()
        gc.collect(step % 2)
        return model(x, range(step))

    def make(model):
        optimizer = adamw(max_grad_norm=limit)(model)
        optimizer.kept = model.kept = []
        return optimizer

    assert compare(Net(reentrant), make, loss, exact=not limit, after=lambda each: [x.grad for x in each.kept]) < 0.3


def test_a_retained_gradient_in_a_graph_from_before_the_last_step():
    model = Net()
    optimizer, first, second = adamw(max_grad_norm=0.1)(model), model.first(batch()), model.last(batch())
    second.retain_grad()
    for output in (first, second):
        gc.collect(1)
        optimizer.backward_step(output.sum())
    assert second.grad.eq(1).all()


def reading(model, x, step):
    """Only the values that the checkpoint reads change, not the graph."""
    weight = model.last.weight.detach() if step else torch.ones(8, 8, device=x.device)
    return model(model.call(lambda x: (x @ weight).sin(), model.blocks[3](x)), ())


@both_checkpoints
def test_a_checkpoint_that_starts_to_read_a_detached_weight(reentrant):
    assert compare(Net(reentrant), adamw(max_grad_norm=0.1), reading, exact=False) < 0.45
    model = Net(reentrant)
    optimizer = adamw()(model)
    optimizer.backward_step(reading(model, batch(), 0))
    with pytest.raises(RuntimeError, match=r"partial.*came back to 'last\.weight'"):
        optimizer.backward_step(reading(model, batch(), 1))
    optimizer.backward_step(reading(model, batch(), 2))


def test_a_function_that_starts_to_read_a_stepped_weight_is_reported():
    model, read = Net(), []

    class Reading(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * sum(map(torch.sum, read), 1))

    optimizer = adamw()(model)
    optimizer.backward_step(model(Reading.apply(model.blocks[3](batch())), ()))
    read.append(model.last.weight)
    with pytest.raises(RuntimeError, match=r"partial.*came back to 'last\.weight'"):
        optimizer.backward_step(model(Reading.apply(model.blocks[3](batch())), ()))


def peak_allocated(call):
    """In bytes, above what was allocated before."""
    if Net.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=False) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("limit", [None, 0.1])
def test_peak_allocated_memory(limit):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))).to(Net.device)
    optimizer, x, size = adamw(max_grad_norm=limit)(model), torch.randn(2, 256, device=Net.device), 4 * 256 * 256
    peaks = [peak_allocated(lambda take=take: take(optimizer, model(x).sum())) for take in [three_calls, one_call] * 2]
    assert peaks[2] >= 16 * size and size <= peaks[3] < 2 * size


def test_the_heap_is_trimmed_only_where_it_would_set_a_new_peak(monkeypatch):
    heap, mb = {"live": 0, "waste": 0}, 1 << 20
    monkeypatch.setattr(trimming, "_resident", lambda: sum(heap.values()) * mb)
    monkeypatch.setattr(trimming, "_trim", lambda _: heap.update(waste=0))
    trimmer = trimming.Trimmer([4 * mb, 64 * mb])
    # Live memory, waste, the next gradient, and the waste that is left.
    for live, waste, coming, left in [(100, 9, 1, 0), (100, 60, 0, 60), (100, 70, 0, 0), (100, 9, 1, 0), (50, 9, 1, 9)]:
        heap.update(live=live, waste=waste)
        trimmer.between([0], [coming])
        assert heap["waste"] == left
    heap.update(live=100, waste=200)  # left by other code
    trimmer.begin([0])
    trimmer.between([0], [0])
    assert heap["waste"] == 200


def test_a_side_stream():
    streams = getattr(torch, Net.device)
    with streams.stream(streams.Stream()):
        assert compare(Net(), adamw(max_grad_norm=0.1), exact=False) < 0.2


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_a_compiled_model(options):
    def layers(model, x):
        x = model.blocks[0](model.first(x))
        torch._dynamo.graph_break()
        return model.last(model.blocks[1](x)).square().mean()

    compiled = torch.compile(layers, backend="aot_eager")
    loss = lambda model, x, _: compiled(model, x)  # noqa: E731
    if options:
        # The three calls come first, and compile a backward that overwrites what it saved.
        with pytest.warns(UserWarning, match="donated_buffer"):
            compare(Net(), adamw(**options), loss)
        torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=not options):
        assert compare(Net(), adamw(**options), loss, exact=not options) < 0.25


def factored(p, g, row=fp.state(lambda p: p.new_zeros(*p.shape[:-1], 1) if p.ndim > 1 else None), *, lr=0.1):
    if row is not None:
        row.lerp_(g.square().mean(-1, keepdim=True), 0.5)
        g = fp.orthogonalize(g * row.rsqrt())
    p -= lr * g


def noisy(p, g, *, lr=0.1):
    p -= lr * (g + torch.randn_like(g))


def anchored(p, g, start=fp.state(torch.clone, exact=True), *, lr=0.1):
    p -= lr * (g / g.norm() + p - start)


@pytest.mark.parametrize("rule", [factored, anchored])
def test_rules_with_axes_stages_and_state(rule):
    assert compare(Net(), lambda model: fp.optim.RuleOptimizer(model, rule), exact=rule is not factored) < 0.2


def test_a_rule_with_noise_draws_one_seed():
    def make(model):
        """A first step draws again when it finds that it has no counts yet."""
        optimizer = fp.optim.RuleOptimizer(model, noisy)
        torch.manual_seed(0)
        three_calls(optimizer, model(torch.ones(6, 8, device=Net.device)))
        return optimizer

    assert compare(Net(), make) < 0.2


def normalized(p, g):
    p -= g / fp.total(g * g).sqrt()


def normalized_later(p, g, *, step):
    p -= g / fp.total(g * g).sqrt() if step > 1 and p.ndim == 1 else 0.1 * g


def counting(p, g, count=fp.shared(0)):
    count += 1
    p -= 0.1 * g / count


def reporting(p, g):
    p -= 0.1 * g
    return g.norm()


@fp.rule(fallback=True)
def looping(p, g):
    p -= 0.1 * g if g.sum() > 0 else 0.2 * g


@pytest.mark.parametrize("rule", [normalized, normalized_later, counting, reporting, looping])
def test_rules_that_need_all_gradients_keep_them(rule):
    with pytest.warns(UserWarning, match=KEEPS) as caught:
        compare(Net(), lambda model: fp.optim.RuleOptimizer(model, rule), after=lambda optimizer: optimizer.result)
    assert len(caught) == 1


def test_a_subclass_with_its_own_step_keeps_them():
    class Signed(fp.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.sign_()
            super().step()

    with pytest.warns(UserWarning, match="Signed has a step"):
        compare(Net(), lambda model: Signed(model, lr=0.1))


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_sparse_gradients(options):
    def loss(model, x, step):
        return model(x + model.table(torch.arange(6, device=x.device) % 4 + step))

    model = Net()
    model.table = nn.Embedding(10, 8, sparse=True)
    compare(model, lambda model: fp.optim.Adagrad(model, **options), loss, exact=False)
    unchanged_by(model, adamw()(model), RuntimeError, "sparse gradient", loss(model, batch(), 0))


def test_the_model_and_the_state_change_between_steps():
    def after(optimizer):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.state.pop(optimizer.param_groups[0]["params"][0])

    def loss(model, x, step):
        if step == 2:
            model.last = nn.Linear(8, 3, device=x.device)
        model.blocks[0].requires_grad_(step != 1)
        return model(x)

    assert compare(Net(), adamw(), loss, 4, after=after) < 0.25


def test_it_leaves_nothing_that_stops_a_copy_or_a_plain_backward():
    model = Net()
    optimizer = adamw()(model)
    optimizer.backward_step(model(batch()))
    twin, _ = pickle.loads(pickle.dumps((model, optimizer)))
    model(batch()).backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is not None for parameter in model.parameters())


def failing(model, error):
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise error

    return model(Failing.apply(model.blocks[3](batch())), (0,))


def test_an_exception_in_backward_says_that_the_step_is_partial():
    model = Net()
    optimizer = adamw()(model)
    with pytest.raises(RuntimeError, match=r"partial: up to 6 of 12.*MemoryError: full"):
        optimizer.backward_step(failing(model, MemoryError("full")))
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="partial"):
        optimizer.backward_step(failing(model, KeyboardInterrupt()))
    assert all(parameter.grad is None for parameter in model.parameters())
    unchanged_by(model, adamw(max_grad_norm=1)(model), MemoryError, "^full$", failing(model, MemoryError("full")))


def test_a_backward_that_cannot_be_repeated_is_refused():
    class Overwriting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0].data.mul_(gradient)

    model = Net()
    loss = model(Overwriting.apply(model.blocks[0](batch())), ())
    optimizer = fp.optim.AdamW(model.blocks[0], max_grad_norm=1)
    unchanged_by(model, optimizer, RuntimeError, "overwrite what it saved", loss)


def test_refusals():
    model = Net()
    unchanged_by(model, fp.optim.SAM(model, fp.optim.AdamW), TypeError, "SAM")
    unchanged_by(model, fp.optim.AdamWScheduleFree(model), RuntimeError, "train mode")
    unchanged_by(model, fp.optim.MeZO(model, lr=0.1), TypeError, "MeZO")
    unchanged_by(model, adamw()(model), TypeError, r"shape \(8,\)", model.last(torch.ones(8, device=Net.device)))
    unchanged_by(model, adamw()(model), RuntimeError, "does not require grad", torch.ones(()))
