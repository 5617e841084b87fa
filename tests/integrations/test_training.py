"""PyTorch's own training features: a run that is stopped and resumed ends where stock PyTorch's does."""

import io
import math

import pytest
import torch
from ranks import starter
from stock import PlainEMA, assert_all_near
from support import assert_same, give_gradients, mlp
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


def _backward(model, step):
    model.zero_grad()
    model(BATCHES[step]).sin().mean().backward()


def _made_up(model, step):
    """Torch refuses backward() in a fork of a process whose autograd has started threads."""
    give_gradients(model, seed=step)


def _optimizer_worker(model, optimizer, gradients, steps):
    optimizer = optimizer(model.parameters(), lr=0.1)
    for step in steps:
        gradients(model, step)
        optimizer.step()


def _manual_worker(model, flat, gradients, steps):
    for step in steps:
        gradients(model, step)
        flat.add_(flat.grad, alpha=-0.1)


@pytest.mark.parametrize("start", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("flattened", ["before", "after"])
def test_hogwild_workers_write_to_the_shared_model(flattened, start):
    """They take turns, so that the result is defined."""
    model, stock, gradients = Run(False).model, Run(False).model, _made_up if start == "fork" else _backward
    if flattened == "before":
        fp.flatten(model)
    flat = fp.flatten(model.share_memory())
    for work, tool, steps in ((_optimizer_worker, fp.optim.SGD, range(3)), (_manual_worker, flat, range(3, 6))):
        process = starter(start).Process(target=work, args=(model, tool, gradients, steps))
        process.start()
        process.join()
        assert process.exitcode == 0
    _optimizer_worker(stock, torch.optim.SGD, gradients, range(6))
    assert_all_near(flat, stock, steps=6)
