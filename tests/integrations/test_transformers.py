"""The Hugging Face Trainer, peft and accelerate: a run that is stopped and resumed ends where stock PyTorch's does."""

import os
import shutil
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from stock import PlainEMA, assert_all_near, examples_in
from support import assert_same, mlp

import flatparams as fp

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from flatparams.integrations.transformers import EMACallback  # noqa: E402

STEPS = 6
# The keys' bias has a gradient of rounding noise, which Adam would amplify with a smaller eps.
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}
TOKENS = torch.randint(20, (32, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def language_model(lora=False):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    if not lora:
        return model
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"])
    return peft.get_peft_model(model, config)


def trainer_of(model, folder, optim, callbacks, **options):
    options = {"save_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | options
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, use_cpu=True, report_to="none", disable_tqdm=True, weight_decay=0.1, **options
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    optimizer = (optim.AdamW, ADAMW)
    return transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=callbacks, optimizer_cls_and_kwargs=optimizer
    )


class PlainCallback(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.ema = PlainEMA(model, 0.5)

    def on_step_end(self, *_, **__):
        self.ema.update()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_trainer_trains_saves_and_resumes(tmp_path, lora):
    stock, plain = language_model(lora), PlainCallback()
    trainer_of(stock, tmp_path / "stock", torch.optim, [plain]).train()
    models, callbacks = [language_model(lora) for _ in range(2)], [EMACallback(0.5) for _ in range(2)]
    flats = [fp.flatten(model) for model in models]
    trainer_of(models[0], tmp_path / "first", fp.optim, callbacks[:1]).train()
    moved = shutil.move(tmp_path / "first/checkpoint-3", tmp_path / "moved")
    trainer_of(models[1], tmp_path / "second", fp.optim, callbacks[1:]).train(str(moved))

    assert_same(*models)
    assert_same(*(callback.ema.weights for callback in callbacks))
    assert_all_near(models[1], stock, STEPS)
    with callbacks[1].ema.applied():
        assert_all_near(models[1], plain.ema.average, STEPS)
    assert_same(flats[1].tensor.clone(), torch.cat([p.flatten() for p in models[1].parameters() if p.requires_grad]))
    assert len(callbacks[1].ema.weights.names) == len(flats[1].names)
    sizes = [
        {file.name: file.stat().st_size for file in (tmp_path / run / "checkpoint-6").glob("*.safetensors")}
        for run in ("stock", "second")
    ]
    assert sizes[0] and sizes[0] == sizes[1]


@pytest.mark.parametrize("added_later", [False, True])
def test_a_just_in_time_checkpoint_has_the_average(tmp_path, added_later):
    class Preempted(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            for each in trainer.callback_handler.callbacks:
                if hasattr(each, "jit_manager") and state.global_step == 1:
                    each.jit_manager.is_checkpoint_requested = True

    unbroken, first, resumed = (EMACallback(0.5, start=1) for _ in range(3))
    trainer_of(language_model(), tmp_path / "unbroken", fp.optim, [unbroken]).train()
    callbacks = [Preempted()] if added_later else [Preempted(), first]
    trainer = trainer_of(language_model(), tmp_path, fp.optim, callbacks, enable_jit_checkpoint=True)
    if added_later:
        trainer.add_callback(first)
    trainer.train()
    trainer_of(language_model(), tmp_path, fp.optim, [resumed]).train(str(tmp_path / "checkpoint-2"))
    assert (first.ema.count, resumed.ema.count) == (1, STEPS - 1)
    assert_same(resumed.ema.weights, unbroken.ema.weights)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_resize_token_embeddings(tied, fused):
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, tie_word_embeddings=tied)
    model = transformers.GPT2LMHeadModel(config)
    ema = fp.EMA(model, 0.5)
    step = fp.optim.SGD(model, lr=0, ema=ema).step if fused else ema.update
    model.lm_head.weight.data += 1
    step()
    model.resize_token_embeddings(24, mean_resizing=False)
    step = fp.optim.SGD(model, lr=0, ema=ema).step if fused else ema.update
    step()
    expected = model.lm_head.weight.detach() - 0.25 * (torch.arange(24) < 20)[:, None]
    torch.testing.assert_close(ema.weights["lm_head.weight"], expected)


@pytest.mark.slow
@on_ranks(2)
def test_the_trainer_on_two_ranks(tmp_path):
    rank = str(torch.distributed.get_rank())
    launched = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
    }
    stock, plain, model, callback = language_model(), PlainCallback(), language_model(), EMACallback(0.5)
    with mock.patch.dict(os.environ, launched):
        trainer_of(stock, tmp_path / "stock", torch.optim, [plain]).train()
        trainer_of(language_model(), tmp_path, fp.optim, [EMACallback(0.5)]).train()
        fp.flatten(model)
        trainer = trainer_of(model, tmp_path / "second", fp.optim, [callback])
        trainer.train(str(tmp_path / "checkpoint-3"))
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_all_near(model, stock, STEPS)
    assert_all_near(callback.ema.weights, plain.ema.average, STEPS)


def test_a_stock_checkpoint_resumes_here_if_the_missing_average_is_accepted(tmp_path):
    stock, model = language_model(), language_model()
    trainer_of(stock, tmp_path, torch.optim, []).train()
    shutil.rmtree(tmp_path / "checkpoint-6")
    with pytest.raises(ValueError, match="no average named 'ema'"):
        trainer_of(model, tmp_path, fp.optim, [EMACallback()]).train(resume_from_checkpoint=True)
    callback = EMACallback(strict=False)
    trainer_of(model, tmp_path, fp.optim, [callback]).train(resume_from_checkpoint=True)
    assert callback.ema.count == 3
    assert_all_near(model, stock, STEPS)


def test_several_averages_are_saved_under_their_names(tmp_path):
    with pytest.raises(ValueError, match="its own name"):
        trainer_of(language_model(), tmp_path, fp.optim, [EMACallback(0.5), EMACallback(0.9)]).train()
    callbacks = [EMACallback(0.5, name="fast"), EMACallback(0.9, name="slow.0.9")]
    trainer_of(language_model(), tmp_path, fp.optim, callbacks, save_total_limit=1).train()
    for callback in callbacks:
        assert_same(torch.load(tmp_path / f"checkpoint-6/{callback.name}.pt")["weights"], callback.ema.weights)


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = trainer_of(language_model(), tmp_path, torch.optim, [])
    scope = {"Trainer": transformers.Trainer, "model": given.model, "args": given.args, "data": given.train_dataset}
    exec(examples_in("compatibility.md")[0], scope)
    assert_same(type(given.model).from_pretrained("averaged"), scope["callback"].ema.weights)


def test_merging_an_adapter_reaches_a_flattened_base():
    model, stock = language_model(lora=True), language_model(lora=True)
    fp.flatten(model, frozen=True).select("*lora_B*").fill_(0.1)
    stock.transformer.h[0].attn.c_attn.lora_B["default"].weight.data.fill_(0.1)
    assert_same(model.merge_and_unload(), stock.merge_and_unload())


def accelerated(optim, steps, load=None, save=None):
    torch.manual_seed(0)
    model, accelerator = mlp(), accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    if optim is fp.optim:
        fp.flatten(model)
        accelerator.register_for_checkpointing(ema := fp.EMA(model, 0.5))
        optimizer = optim.AdamW(model, ema=ema, **ADAMW)
    else:
        ema, optimizer = PlainEMA(model, 0.5), optim.AdamW(model.parameters(), **ADAMW)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if load:
        accelerator.load_state(load)
    for _ in range(2 * steps):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(4, 5)).sin().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and optim is torch.optim:
            ema.update()
    if save:
        accelerator.save_state(save)
    return model, ema


def test_accelerate_trains_saves_and_resumes(tmp_path):
    accelerated(fp.optim, 2, save=tmp_path)
    (model, ema), (stock, plain) = accelerated(fp.optim, STEPS - 2, load=tmp_path), accelerated(torch.optim, STEPS)
    assert_all_near(model, stock, STEPS)
    assert_all_near(ema.weights, plain.average, STEPS)
