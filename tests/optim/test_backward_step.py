"""`backward_step` against backward, step and zero_grad on a copy of the model."""

import copy
import pickle

import pytest
import torch
from optimizing import every_case
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatparams as fp

pytestmark = pytest.mark.filterwarnings("error:backward_step", "error:A hook")
KEEPS = "keeps all gradients"
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])


class Net(nn.Module):
    def __init__(self, reentrant=None, extras=False, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.first, self.last = nn.Linear(8, 8, bias), nn.Linear(8, 8, bias)
        more = (lambda: [nn.BatchNorm1d(8), nn.Dropout(0.3)]) if extras else list
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8, bias), *more(), nn.Tanh()) for _ in range(4))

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
    found["random"] = torch.get_rng_state()
    return found | {"emas": [(ema.state_dict()["weights"], ema.calls) for ema in optimizer._emas]}


def compare(model, make, loss=plain_loss, steps=3, exact=True, after=lambda optimizer: None, scaler=lambda: None):
    """Returns the most gradients that backward_step had at once in its last step, as a share of the model."""
    results, before = [], copy.deepcopy(model.state_dict())
    for take, each in ((three_calls, copy.deepcopy(model)), (one_call, model)):
        optimizer, scaling, seen, live = make(each), scaler(), [], []
        torch.manual_seed(1)
        parameters = [parameter for parameter in each.parameters() if parameter.requires_grad]
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(
                lambda _: live.append(sum(p.numel() for p in parameters if p.grad is not None))  # noqa: B023
            )
        for step in range(steps):
            value = loss(each, torch.randn(6, 8), step)
            live.clear()
            take(optimizer, value, scaling)
            if scaling:
                scaling.update()
                seen.append(scaling.get_scale())
            seen.append(after(optimizer))
        results.append(tensors(each, optimizer) | {"seen": seen})
    # A norm that is summed by buckets differs in its last bit.
    torch.testing.assert_close(*results, **{"rtol": 0, "atol": 0} if exact else {"rtol": 2e-5, "atol": 2e-6})
    assert any(not torch.equal(before[name], value) for name, value in model.state_dict().items())
    return max(live) / sum(parameter.numel() for parameter in parameters)


def unchanged_by(model, optimizer, error, match, loss=None):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=match):
        optimizer.backward_step(model(torch.randn(6, 8)) if loss is None else loss)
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
    optimizer.backward_step(model(torch.randn(6, 8), (0, 1)))
    with pytest.raises(RuntimeError, match=r"partial.*came back to 'blocks\.1\.0"):
        optimizer.backward_step(model(torch.randn(6, 8), (1, 1)))
    assert all(parameter.grad is None for parameter in model.parameters())
    optimizer.backward_step(model(torch.randn(6, 8), (1, 1)))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_other_leaves_get_their_gradient_once(reentrant):
    def make(model):
        return fp.optim.AdamW([*model.first.parameters(), *model.blocks[1].parameters()], max_grad_norm=0.1)

    model, inputs = Net(reentrant), torch.randn(6, 8, requires_grad=True)
    twin, optimizer = copy.deepcopy(model), make(model)
    expected = torch.autograd.grad(Net()(inputs), inputs)[0]
    twin(inputs.detach()).backward()
    model.last.bias.grad = torch.ones(8)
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
        loss = model(torch.randn(6, 8))
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        take(optimizer, loss)
        torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.get_total_norm(gradients))


def test_a_plain_step_clips_by_its_own_norm_afterwards():
    model, twin = Net(), Net()
    optimizers = adamw(max_grad_norm=0.1)(model), adamw(max_grad_norm=0.1)(twin)
    for take in (one_call, three_calls, one_call, three_calls):
        x = torch.randn(6, 8)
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
        with torch.autocast("cpu", torch.float16):
            return model(x)

    def make(model):
        return fp.optim.AdamW(model, ema=fp.EMA(model, 0.5), **options)

    # The first steps overflow.
    scaler = lambda: torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=1 / 16, growth_interval=2)  # noqa: E731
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
def test_schedulers_and_hooks():
    def make(model):
        optimizer = adamw()(model)
        optimizer.scheduler, optimizer.seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []

        def before(*_):
            optimizer.param_groups[0]["weight_decay"] += 0.1
            optimizer.seen.append(model.last.bias.detach().clone())

        optimizer.register_step_pre_hook(before)
        optimizer.register_step_post_hook(lambda *_: optimizer.seen.append(model.first.bias.detach().clone()))
        return optimizer

    assert compare(Net(), make, after=lambda optimizer: (optimizer.scheduler.step(), list(optimizer.seen))) < 0.2


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}])
def test_a_hook_that_changes_gradients_gets_them(options):
    def make(model):
        optimizer = fp.optim.SGD(model, lr=0.1, **options)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.02))
        return optimizer

    with pytest.warns(UserWarning, match=KEEPS):
        compare(Net(), make, scaler=lambda: torch.amp.GradScaler("cpu"))


def test_a_hook_after_the_step_is_told_that_gradients_were_freed():
    model, seen = Net(), []
    optimizer = adamw()(model)
    optimizer.register_step_post_hook(lambda *_: seen.append(model.last.bias.grad))
    for warning in ("had freed", KEEPS):
        with pytest.warns(UserWarning, match=warning):
            optimizer.backward_step(model(torch.randn(6, 8)))
    assert seen[0] is None and seen[1] is not None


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
        three_calls(optimizer, model(torch.ones(6, 8)))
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
        return model(x + model.table(torch.arange(6) % 4 + step))

    model = Net()
    model.table = nn.Embedding(10, 8, sparse=True)
    compare(model, lambda model: fp.optim.Adagrad(model, **options), loss, exact=False)
    unchanged_by(model, adamw()(model), RuntimeError, "sparse gradient", loss(model, torch.randn(6, 8), 0))


def test_the_model_and_the_state_change_between_steps():
    def after(optimizer):
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.state.pop(optimizer.param_groups[0]["params"][0])

    def loss(model, x, step):
        if step == 2:
            model.last = nn.Linear(8, 3)
        model.blocks[0].requires_grad_(step != 1)
        return model(x)

    assert compare(Net(), adamw(), loss, 4, after=after) < 0.25


def test_it_leaves_nothing_that_stops_a_copy_or_a_plain_backward():
    model = Net()
    optimizer = adamw()(model)
    optimizer.backward_step(model(torch.randn(6, 8)))
    twin, _ = pickle.loads(pickle.dumps((model, optimizer)))
    model(torch.randn(6, 8)).backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is not None for parameter in model.parameters())


def failing(model, error):
    def fail(_):
        raise error

    x = model.blocks[3](torch.randn(6, 8))
    x.register_hook(fail)
    return model(x, (0,))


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
    loss = model(Overwriting.apply(model.blocks[0](torch.randn(6, 8))), ())
    optimizer = fp.optim.AdamW(model.blocks[0], max_grad_norm=1)
    unchanged_by(model, optimizer, RuntimeError, "overwrite what it saved", loss)


def test_refusals():
    model = Net()
    unchanged_by(model, fp.optim.SAM(model, fp.optim.AdamW), TypeError, "SAM")
    unchanged_by(model, fp.optim.AdamWScheduleFree(model), RuntimeError, "train mode")
    unchanged_by(model, fp.optim.MeZO(model, lr=0.1), TypeError, "MeZO")
    unchanged_by(model, adamw()(model), TypeError, r"shape \(8,\)", model.last(torch.ones(8)))
    unchanged_by(model, adamw()(model), RuntimeError, "does not require grad", torch.ones(()))
