"""Each trainer writes checkpoints, the command averages them, and the trainer's own loader reads the output."""

import argparse
import enum

import pytest
import torch
from files import mean
from safetensors.torch import load_file
from support import assert_same, convnet
from typer.testing import CliRunner

import flatparams as fp
from flatparams.cli import app


def average(*arguments):
    done = CliRunner().invoke(app, ["average", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr


def test_the_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    from flatparams.integrations.transformers import EMACallback

    def trainer(steps):
        config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        options = {"max_steps": steps, "save_steps": 1, "learning_rate": 0.1, "use_cpu": True, "disable_tqdm": True}
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(11, (32, 4))]
        arguments = transformers.TrainingArguments(tmp_path / "run", report_to=[], **options)
        model = transformers.GPT2LMHeadModel(config)
        return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[EMACallback(decay=0.5)])

    trainer(3).train()
    steps, out = [tmp_path / f"run/checkpoint-{step}" for step in (2, 3)], tmp_path / "out"
    average(tmp_path / "run", "--last", 2, "-o", out)
    models = [transformers.GPT2LMHeadModel.from_pretrained(path) for path in (*steps, out)]
    assert_same(models[2], mean([model.state_dict() for model in models[:2]]))
    assert_same(torch.load(out / "ema.pt")["weights"], mean([torch.load(each / "ema.pt")["weights"] for each in steps]))
    assert (out / "optimizer.pt").read_bytes() == (steps[1] / "optimizer.pt").read_bytes()
    resumed = trainer(4)
    resumed.train(resume_from_checkpoint=str(out))
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4}
    average(tmp_path / "run", "--last", 2, "-o", tmp_path / "light", "--no-resumable")
    assert not (tmp_path / "light/optimizer.pt").exists()


class Activation(enum.Enum):
    RELU = "ReLU"
    TANH = "Tanh"


def test_lightning_with_omegaconf(tmp_path):
    lightning, omegaconf = pytest.importorskip("lightning"), pytest.importorskip("omegaconf")
    from flatparams.integrations.lightning import EMACallback

    class Module(lightning.LightningModule):
        def __init__(self, config, activation=Activation.RELU, last=None):
            super().__init__()
            self.save_hyperparameters()
            middle = getattr(torch.nn, activation.value)()
            self.layers = torch.nn.Sequential(torch.nn.Linear(config.model.width, 2), middle, last)

        def training_step(self, batch, _):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    config = omegaconf.OmegaConf.create({"size": 3, "model": {"width": "${size}", "tags": ["a"]}})
    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True), EMACallback(0.5)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet)
    with pytest.warns(match="is an instance of `nn.Module`"):
        module = Module(config, Activation.TANH, torch.nn.Linear(2, 1))
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(4, 3)))
    average(tmp_path, "--last", 2, "-o", out := tmp_path / "mean.ckpt")
    files = tmp_path / "epoch=1-step=8.ckpt", tmp_path / "epoch=2-step=12.ckpt", out
    *inputs, output = (torch.load(file, weights_only=False) for file in files)
    loaded = Module.load_from_checkpoint(out, weights_only=False)
    assert_same(loaded, mean([each["state_dict"] for each in inputs]))
    assert type(loaded.layers[1]) is torch.nn.Tanh and loaded.hparams.config == config
    assert (output["epoch"], output["global_step"]) == (2, 12)
    assert_same(output["optimizer_states"][0]["state"], inputs[1]["optimizer_states"][0]["state"])
    *averages, found = (each["callbacks"][callbacks[1].state_key]["weights"] for each in (*inputs, output))
    assert_same(found, mean(averages))


def test_timm(tmp_path):
    timm = pytest.importorskip("timm")
    models, averages = [convnet() for _ in range(2)], [convnet() for _ in range(2)]
    for epoch, (model, ema) in enumerate(zip(models, averages)):
        arguments = model, torch.optim.SGD(model.parameters()), argparse.Namespace(model="tiny"), ema
        timm.utils.CheckpointSaver(*arguments, checkpoint_dir=tmp_path).save_checkpoint(epoch, metric=1.0)
    average(tmp_path, "--last", 2, "-o", out := tmp_path / "mean.pth.tar")
    assert_same(timm.models.load_state_dict(str(out)), mean([each.state_dict() for each in averages]))
    model = convnet()
    assert timm.models.resume_checkpoint(model, str(out)) == 2
    assert_same(model, mean([each.state_dict() for each in models]))


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_with_two_models(tmp_path, safe):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)
    models = accelerator.prepare(convnet(), torch.nn.Linear(2, 3))
    optimizer = accelerator.prepare(torch.optim.SGD(models[1].parameters()))
    accelerator.register_for_checkpointing(ema := fp.EMA(models[1], 0.5))
    saved = []
    for name, rate in (("first", 0.1), ("second", 0.2)):
        optimizer.param_groups[0]["lr"] = rate
        for parameter in (*models[0].parameters(), *models[1].parameters()):
            torch.nn.init.normal_(parameter)
        ema.update()
        accelerator.save_state(tmp_path / name, safe_serialization=safe)
        held = (*(model.state_dict() for model in models), ema.state_dict()["weights"])
        saved.append([{name: value.clone() for name, value in each.items()} for each in held])
    average(tmp_path / "first", tmp_path / "second", "-o", tmp_path / "out")
    accelerator.load_state(tmp_path / "out")
    assert_same([*(model.state_dict() for model in models), ema.state_dict()["weights"]], list(map(mean, zip(*saved))))
    assert optimizer.param_groups[0]["lr"] == 0.1


def unet(diffusers):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_diffusers_pipeline(tmp_path, variant):
    diffusers = pytest.importorskip("diffusers")
    models = [unet(diffusers) for _ in range(2)]
    for name, model in zip("ab", models):
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler(7))
        pipeline.save_pretrained(tmp_path / name, variant=variant, max_shard_size=9000 if name == "b" else None)
    average(tmp_path / "a", tmp_path / "b", "-o", tmp_path / "out")
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", variant=variant)
    assert_same(loaded.unet, mean([model.state_dict() for model in models]))
    assert loaded.scheduler.config.num_train_timesteps == 7
    assert_same(dict(fp.checkpoints.open(tmp_path / "out", key="unet")), loaded.unet.state_dict())


def test_the_checkpoints_of_diffusers_training_scripts(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.training_utils import EMAModel

    models, averages = [unet(diffusers) for _ in range(2)], [unet(diffusers) for _ in range(2)]
    for step, model, other in zip((9, 10), models, averages):
        ema = EMAModel(other.parameters(), model_cls=type(model), model_config=model.config)
        ema.optimization_step = step
        ema.save_pretrained(tmp_path / f"checkpoint-{step}/unet_ema")
        model.save_pretrained(tmp_path / f"checkpoint-{step}/unet")
        torch.save(ema.state_dict(), tmp_path / f"checkpoint-{step}/custom_checkpoint_0.pkl")
    average(tmp_path, "--last", 2, "-o", out := tmp_path / "out")
    assert_same(
        load_file(out / "unet/diffusion_pytorch_model.safetensors"), mean([each.state_dict() for each in models])
    )
    expected = list(mean([dict(each.named_parameters()) for each in averages]).values())
    loaded = EMAModel.from_pretrained(out / "unet_ema", type(model))
    ema.load_state_dict(torch.load(out / "custom_checkpoint_0.pkl"))
    assert_same([loaded.shadow_params, ema.shadow_params], [expected] * 2)
    assert loaded.optimization_step == 10
