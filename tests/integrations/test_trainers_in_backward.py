"""Trainers that step inside backward end where the stock ones do."""

import pytest
import torch
from arrivals import live_shares
from support import mlp
from torch.utils.data import DataLoader

import flatparams as fp

ADAMW = {"lr": 0.01, "eps": 1e-4}


def averaged(model):
    ema = fp.EMA(model, 0.5)
    return fp.optim.AdamW(model, ema=ema, **ADAMW), ema


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_hugging_face_trainer(tmp_path, accumulation):
    transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    from flatparams.integrations.transformers_backward import BackwardStepTrainer

    tokens, results = torch.randint(20, (16, 6)), []
    for kind in (transformers.Trainer, BackwardStepTrainer):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        optimizer, ema = averaged(model)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=accumulation,
            max_grad_norm=0.1, logging_steps=1, save_strategy="no", use_cpu=True, report_to="none", disable_tqdm=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = kind(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        with live_shares() as live:
            trainer.train()
        norms = torch.tensor([entry["grad_norm"] for entry in trainer.state.log_history[:3]])
        results.append((model.state_dict(), ema.state_dict()["weights"], ema.count, norms))
    torch.testing.assert_close(*results)
    assert accumulation > 1 or max(live) < 0.6


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_lightning(tmp_path, accumulation):
    lightning = pytest.importorskip("lightning")
    from flatparams.integrations.lightning_backward import BackwardStepModule

    data, results = DataLoader(torch.randn(16, 5), batch_size=4), []
    for base in (lightning.LightningModule, BackwardStepModule):

        class Model(base):
            def training_step(self, batch, index):
                return None if index == 3 else self.net(batch).sin().mean()

            def configure_optimizers(self):
                optimizer, self.ema = averaged(self.net)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        torch.manual_seed(0)
        model = Model()
        model.net = mlp()
        trainer = lightning.Trainer(
            default_root_dir=tmp_path, max_epochs=2, accelerator="cpu", gradient_clip_val=0.1, logger=False,
            accumulate_grad_batches=accumulation, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        with live_shares() as live:
            trainer.fit(model, data)
        results.append((model.state_dict(), model.ema.state_dict()["weights"], model.ema.count, trainer.global_step))
    torch.testing.assert_close(*results)
    assert accumulation > 1 or max(live) < 0.6


def test_a_trainer_that_was_interrupted_loses_no_step():
    pytest.importorskip("transformers")
    from flatparams.integrations.transformers_backward import _skip_next_step

    weight = torch.ones(2, requires_grad=True)
    optimizer = fp.optim.SGD([weight], lr=0.25)
    _skip_next_step(optimizer)
    optimizer.backward_step(weight.sum())
    assert weight.tolist() == [0.75, 0.75] and "step" not in vars(optimizer)
