"""PyTorch's own training features: a run that is stopped and resumed ends where stock PyTorch's does."""

import functools
import io
import math
import multiprocessing

import pytest
import torch
from stock import PlainEMA, assert_all_near
from support import assert_same, mlp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import flatparams as fp

BATCHES = torch.randn(6, 4, 5, generator=torch.Generator().manual_seed(0))


class Run:
    def __init__(self, ours, device="cpu", dtype=torch.float32):
        torch.manual_seed(0)
        self.model, self.scaler = mlp().to(device, dtype), torch.amp.GradScaler(device, 256.0, growth_interval=2)
        if ours:
            self.flat, self.ema = fp.flatten(self.model), fp.EMA(self.model, 0.5)
            self.optimizer = fp.optim.AdamW(self.model, lr=0.01, ema=self.ema)
        else:
            self.ema, self.optimizer = PlainEMA(self.model, 0.5), torch.optim.AdamW(self.model.parameters(), lr=0.01)
            self.optimizer.register_step_post_hook(lambda *_: self.ema.update())
        self.parts = self.model, self.optimizer, self.ema, self.scaler

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def check(train, device="cpu"):
    """`train(run, steps)` in two halves with a file between them, against stock PyTorch in one go."""
    first, second, stock, file = Run(True, device), Run(True, device), Run(False, device), io.BytesIO()
    train(first, range(3))
    torch.save([part.state_dict() for part in first.parts], file)
    for part, state in zip(second.parts, torch.load(io.BytesIO(file.getvalue()))):
        part.load_state_dict(state)
    train(second, range(3, 6))
    train(stock, range(6))
    assert_all_near(second.model, stock.model, steps=6)
    with second.ema.applied():
        assert_all_near(second.model, stock.ema.average, steps=6)
    assert_same(second.flat.tensor.clone(), torch.nn.utils.parameters_to_vector(second.model.parameters()))
    return second, stock


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_that_skips_steps(device, dtype, unscale):
    def train(run, steps):
        for step in steps:
            run.optimizer.zero_grad()
            with torch.autocast(device, dtype):
                loss = run.model(BATCHES[step].to(device)).float().sin().mean()
            run.scaler.scale(loss * (math.inf if step in (0, 4) else 1)).backward()
            if unscale:
                run.scaler.unscale_(run.optimizer)
                torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            run.scaler.step(run.optimizer)
            run.scaler.update()

    ours, stock = check(train, device)
    assert ours.ema.count == 4 and ours.scaler.get_scale() == stock.scaler.get_scale()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def train(run, steps):
        for step in steps:
            hidden = run.model[0](BATCHES[step].to(device))
            run.step(checkpoint(run.model[1:], hidden, use_reentrant=reentrant).sin().mean())

    check(train, device)


def test_checkpoint_wrappers_do_not_change_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    def train(run, steps):
        apply_activation_checkpointing(run.model, check_fn=lambda module: isinstance(module, torch.nn.Linear))
        for step in steps:
            run.step(run.model(BATCHES[step]).sin().mean())

    check(train)


class Labelled(Dataset):
    """Each worker perturbs its own copy of a teacher, which must not reach the parent's."""

    def __init__(self, steps):
        torch.manual_seed(1)
        self.steps, self.teacher = steps, mlp()
        self.flat = fp.flatten(self.teacher)

    def __len__(self):
        return len(self.steps)

    def __getitem__(self, index):
        with self.flat.preserved(), torch.no_grad():
            self.flat.perturb_(0.1, seed=self.steps[index])
            return BATCHES[self.steps[index]], self.teacher(BATCHES[self.steps[index]])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_dataloader_workers_that_use_the_library(start):
    def train(run, steps):
        workers = {"num_workers": 2, "multiprocessing_context": start} if hasattr(run, "flat") else {}
        for x, y in DataLoader(Labelled(steps), batch_size=None, **workers):
            run.step((run.model(x) - y).square().mean())

    check(train)


def _hogwild_worker(model, optimizer, batches):
    optimizer = optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()


def _manual_worker(flat, model, batches):
    for batch in batches:
        model.zero_grad()
        model(batch).sin().mean().backward()
        flat.add_(flat.grad, alpha=-0.1)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("flattened", ["before", "after"])
def test_hogwild_workers_write_to_the_shared_model(flattened, start):
    """They take turns, so that the result is defined."""
    model, stock = Run(False).model, Run(False).model
    if flattened == "before":
        fp.flatten(model)
    flat = fp.flatten(model.share_memory())
    sgd = functools.partial(fp.optim.SGD, lr=0.1)
    for work, *arguments in ((_hogwild_worker, model, sgd, BATCHES[:3]), (_manual_worker, flat, model, BATCHES[3:])):
        process = multiprocessing.get_context(start).Process(target=work, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == 0
    _hogwild_worker(stock, functools.partial(torch.optim.SGD, lr=0.1), BATCHES)
    assert_all_near(flat, stock, steps=6)
