"""Lightning: a run that is stopped and resumed ends where stock PyTorch's does."""

import pytest
import torch
from ranks import on_ranks
from stock import PlainEMA, assert_all_near, examples_in
from support import assert_same, mlp, state_of
from torch.utils.data import DataLoader

import flatparams as fp

lightning = pytest.importorskip("lightning")

from flatparams.integrations.lightning import EMACallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
DATA = DataLoader(torch.randn(16, 5, generator=torch.Generator().manual_seed(0)), batch_size=4)


class Model(lightning.LightningModule):
    def __init__(self, optim):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.optim, self.validated = mlp(), optim, []
        self.flat = fp.flatten(self) if optim is fp.optim else None

    def training_step(self, batch):
        return self.net(batch).sin().mean()

    def validation_step(self, batch):
        self.validated.append(state_of(self))

    def configure_optimizers(self):
        optimizer = self.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class PlainCallback(lightning.Callback):
    def on_train_start(self, trainer, model):
        self.ema = PlainEMA(model, 0.5)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if index % 2:
            self.ema.update()


def trainer_of(folder, epochs, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "devices": 1, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2} | options
    return lightning.Trainer(default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), **quiet, **options)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_lightning_trains_saves_and_resumes(tmp_path, device, precision):
    options = {"accelerator": device, "precision": precision}
    stock, plain = Model(torch.optim), PlainCallback()
    trainer_of(tmp_path / "stock", 3, plain, **options).fit(stock, DATA, DATA)
    first = trainer_of(tmp_path / "first", 1, EMACallback(0.5), **options)
    first.fit(Model(fp.optim), DATA, DATA)
    path, model, callback = first.checkpoint_callback.best_model_path, Model(fp.optim), EMACallback(0.5)
    model.to(stock.net[0].weight.dtype)  # Lightning loads a checkpoint before it converts the model
    assert_same(torch.load(path)["state_dict"], first.lightning_module)
    trainer_of(tmp_path / "second", 3, callback, **options).fit(model, DATA, DATA, ckpt_path=path)

    assert callback.ema.count == 6
    assert_all_near(model, stock, steps=6)
    assert_all_near(callback.ema.weights, plain.ema.average, steps=6)
    assert_same(model.validated[-1], callback.ema.weights)
    assert_same(model.flat.tensor.clone(), torch.nn.utils.parameters_to_vector(model.parameters()))


def test_a_second_fit_goes_on_and_later_validation_sees_the_model(tmp_path):
    model, callback = Model(fp.optim), EMACallback(0.5)
    trainer = trainer_of(tmp_path, 1, callback)
    trainer.fit(model, DATA, DATA)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, DATA, DATA)
    assert callback.ema.count == 4
    trainer.validate(model, DATA, verbose=False)
    assert_same(model.validated[-1], model)


def test_an_exception_in_validation_gives_the_model_its_weights_back(tmp_path):
    model, stock = Model(fp.optim), Model(torch.optim)
    model.validation_step = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer_of(tmp_path, 1, EMACallback(0.5), num_sanity_val_steps=0).fit(model, DATA, DATA)
    trainer_of(tmp_path, 1).fit(stock, DATA)
    assert_all_near(model, stock, steps=2)


class Scored(Model):
    def validation_step(self, batch):
        super().validation_step(batch)
        self.log("loss", (self.net(batch).sin().mean() - self.current_epoch % 2))

    test_step = predict_step = Model.validation_step


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_checkpoint_is_scored_as_it_was_chosen(tmp_path, weights_only):
    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss", save_weights_only=weights_only)
    model, trainer = Scored(fp.optim), trainer_of(tmp_path, 3, EMACallback(0.5), best, num_sanity_val_steps=0)
    trainer.fit(model, DATA, DATA)
    chosen = model.validated[len(DATA)]
    assert trainer.validate(model, DATA, ckpt_path="best", verbose=False)[0]["loss"] == best.best_model_score
    for run in (trainer.test, trainer_of(tmp_path, 1, EMACallback(0.5)).predict):
        run(model, DATA, ckpt_path=best.best_model_path)
        assert_same(model.validated[-1], chosen)
    assert_same(model, torch.load(best.best_model_path)["state_dict"])


def test_two_callbacks_leave_the_trained_weights_and_take_the_options_of_an_ema(tmp_path):
    model, stock = Model(fp.optim), Model(torch.optim)
    callbacks = EMACallback(0.5, start=3), EMACallback(sigma_rel=0.1, name="power")
    trainer_of(tmp_path, 2, *callbacks).fit(model, DATA, DATA)
    trainer_of(tmp_path, 2).fit(stock, DATA)
    assert_all_near(model, stock, steps=4)
    assert [(each.ema.count, each.ema.sigma_rel) for each in callbacks] == [(1, None), (4, 0.1)]


def test_resuming_without_an_average_is_refused(tmp_path):
    first = trainer_of(tmp_path, 1)
    first.fit(Model(torch.optim), DATA)
    with pytest.raises(ValueError, match="strict=False"):
        trainer_of(tmp_path, 2, EMACallback()).fit(
            Model(fp.optim), DATA, ckpt_path=first.checkpoint_callback.best_model_path
        )


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"lightning": lightning, "model": Model(fp.optim), "train_loader": DATA, "val_loader": DATA}
    exec(examples_in("compatibility.md")[1], scope)
    saved = torch.load(scope["trainer"].checkpoint_callback.best_model_path)["callbacks"]["flatparams.ema"]
    assert_same(scope["model"].validated[-1], saved["weights"])


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.slow
@pytest.mark.parametrize("distributed_checkpoint", [False, True])
@on_ranks(2)
def test_lightning_with_fsdp(tmp_path, distributed_checkpoint):
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Started(LightningEnvironment):
        creates_processes_externally = True
        local_rank = staticmethod(torch.distributed.get_rank)

    def fit(epochs, path=None):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed_checkpoint)
        options = {
            "devices": 2,
            "plugins": [Started()],
            "use_distributed_sampler": False,
            "enable_checkpointing": False,
        }
        trainer = trainer_of(
            tmp_path, epochs, callback := EMACallback(0.5, validate=False), strategy=strategy, **options
        )
        trainer.fit(model := Sharded(fp.optim), DATA, ckpt_path=path)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model, callback.ema

    fit(1)
    model, ema = fit(3, tmp_path / "1.ckpt")
    stock, plain = Model(torch.optim), PlainCallback()
    trainer_of(tmp_path, 3, plain, enable_checkpointing=False).fit(stock, DATA)
    assert_all_near(model, stock, steps=6)
    assert_all_near(ema.weights, plain.ema.average, steps=6)
