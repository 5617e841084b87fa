import pytest

from flatparams.checkpoints.formats import prefix_or
from flatparams.checkpoints.locating import inputs
from flatparams.checkpoints.runs import newest


def picked(folder, names, count=2):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return " ".join(path.name for path in newest([folder], count, folder / "mean-2.pt"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "checkpoint-3000/model.safetensors checkpoint-500/model.safetensors checkpoint-1000/model.safetensors "
            "runs1/events model-00001-of-00002.safetensors model-00002-of-00002.safetensors",
            "checkpoint-1000 checkpoint-3000",
        ),
        (
            "epoch=9-step=90.ckpt epoch=10-step=100.ckpt epoch=2-step=20.ckpt last.ckpt",
            "epoch=9-step=90.ckpt epoch=10-step=100.ckpt",
        ),
        (
            "loss=0.9-epoch=1.ckpt loss=0.25-epoch=3.ckpt loss=1.5e-05-epoch=2.ckpt",
            "loss=1.5e-05-epoch=2.ckpt loss=0.25-epoch=3.ckpt",
        ),
        (
            "checkpoint_2_900.pt checkpoint_10_4000.pt checkpoint_2_1000.pt checkpoint_best.pt",
            "checkpoint_2_1000.pt checkpoint_10_4000.pt",
        ),
        (
            "resnet50_9.PT resnet50_11.PT resnet50_10.PT optimizer_11.pt ._resnet50_11.PT mean-2.pt",
            "resnet50_10.PT resnet50_11.PT",
        ),
        (
            "m.ckpt-9.index m.ckpt-9.meta m.ckpt-10.index m.ckpt-10.data-00000-of-00001 m.ckpt-8.index checkpoint",
            "m.ckpt-9 m.ckpt-10",
        ),
        ("epoch1_iter900.pt epoch2_iter100.pt epoch1_iter100.pt", "epoch1_iter900.pt epoch2_iter100.pt"),
        ("ckpt_acc91_ep3.pt ckpt_acc90_ep5.pt ckpt_acc95_ep1.pt", "ckpt_acc91_ep3.pt ckpt_acc90_ep5.pt"),
        ("m_acc91_3.pt m_acc90_5.pt m_acc95_1.pt", "m_acc91_3.pt m_acc90_5.pt"),
        ("epoch-9.weights.h5 epoch-10.weights.h5 best.weights.h5", "epoch-9.weights.h5 epoch-10.weights.h5"),
        ("s9/unet/diffusion_pytorch_model.bin s10/model.safetensors s11/notes.txt", "s9 s10"),
        ("m_900.pt m_1k.pt m_1.5k.pt m_900k.pt m_1M.pt m_1.2M.pt", "m_1M.pt m_1.2M.pt"),
        ("epoch=1.ckpt epoch=2.ckpt last.ckpt last-v1.ckpt loss=0.5.ckpt", "epoch=1.ckpt epoch=2.ckpt"),
    ],
    ids=lambda names: names.split()[0],
)
def test_the_newest_by_step(tmp_path, names, expected):
    assert picked(tmp_path, names) == expected


@pytest.mark.parametrize(
    ("names", "count", "cause"),
    [
        ("a1.pt a2.pt", 3, "found 2: a1.pt, a2.pt"),
        ("a1.pt a2.pt", 0, "at least 1"),
        ("model_1.pt model_2.pt ema_1.pt ema_2.pt", 2, r"several series of checkpoints: ema_\*.pt, model_\*.pt"),
        ("G_1.pt G_2.pt D_1.pt", 2, r"D_\*.pt, G_\*.pt"),
        ("epoch1.pt epoch1.5.pt epoch2.pt", 2, "do not say which is the newest"),
        ("a1.pt a01.pt a2.pt", 2, "same step"),
        ("m_91_3.pt m_90_5.pt m_95_1.pt", 2, "do not say which is the newest"),
        ("1_iter900.pt 2_iter100.pt", 1, "do not say which is the newest"),
        ("m_acc91.pt m_acc90.pt", 1, "do not say which is the newest"),
    ],
)
def test_an_unclear_run_is_refused(tmp_path, names, count, cause):
    with pytest.raises(ValueError, match=cause):
        picked(tmp_path, names, count)


def test_last_picks_among_given_paths(tmp_path):
    paths = [tmp_path / f"checkpoint-{step}" / "ema.pt" for step in (1000, 3000, 500)]
    assert newest(paths, 2, tmp_path / "out") == paths[:2]


def test_the_files_of_one_tensorflow_checkpoint_are_one_input(tmp_path):
    for name in ("c-1.data-00000-of-00002", "c-1.data-00001-of-00002", "c-2.data-00000-of-00001", "c-2.meta"):
        (tmp_path / name).touch()
        (tmp_path / name).with_suffix(".index").touch()
    for typed in (sorted(tmp_path.iterdir()), tmp_path / "c-*"):
        assert [prefix_or(path).name for path in inputs(typed)] == ["c-1", "c-2"]
    assert len(inputs([tmp_path / "c-1"] * 2)) == 2
