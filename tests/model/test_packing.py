"""Where flatten puts parameters, what must stay put, and that the rest of the ecosystem does not notice."""

import gc
import io
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
from support import Tied, assert_same, bag, convnet, give_gradients, mlp, state_of
from torch import nn
from torch.nn.utils import parameters_to_vector
from zoo import joined, overlapping, trainable, zoo

import flatparams as fp


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


def test_objects_hooks_ties_strides_and_gradients_are_kept(device):
    model, seen = zoo(device=device), []
    give_gradients(model)
    model.scale.register_hook(seen.append)
    model.scale.note = "kept"

    def described():
        return [(id(p), id(p.grad), p.stride(), p.requires_grad, type(p)) for p in model.parameters()]

    before, values, frozen = described(), state_of(model), model.frozen.data_ptr()
    for move in (fp.flatten, lambda model: fp.flatten(model).release()):
        move(model)
        assert described() == before and model.head.weight is model.embed.weight
        assert_same(model, values)
        (2 * model.scale).backward()
    assert seen == [2, 2] and model.scale.note == "kept" and model.frozen.data_ptr() == frozen


def test_flattening_between_forward_and_backward_is_no_write():
    model = mlp()
    loss = model(torch.ones(2, 5)).sum()
    fp.flatten(model)
    loss.backward()
    assert model[2].bias.grad.tolist() == [2, 2, 2]


def test_the_tensor_is_parameters_to_vector():
    model = convnet()
    expected, flat = parameters_to_vector(model.parameters()), fp.flatten(model)
    assert_same(flat.tensor.clone(), expected)
    flat.tensor *= 2
    assert_same(parameters_to_vector(model.parameters()), 2 * expected)


def check_gaps(model, flat, align):
    assert all(address % align == 0 for address in addresses(model))
    assert len(flat.tensor) > flat.numel() == 11
    assert flat.fill_(1).add_(1).tensor.sum() == 22
    give_gradients(model)
    assert flat.clone().tensor.shape == flat.grad.tensor.shape == flat.tensor.shape
    assert (flat + 1).tensor.sum() == 33 and flat.zeros_like().perturb_(1).tensor.count_nonzero() == 11
    flat.tensor.fill_(3)
    assert flat.sum() == 33 and flat.norm(1) == 33 and flat.to_vector().tolist() == [3] * 11


def test_gaps_are_zero_and_no_operation_sees_them():
    model = bag((3,), (), (7,))
    check_gaps(model, fp.flatten(model, align=64), 64)


def test_several_dtypes_have_a_tensor_each():
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1).half(), nn.Linear(1, 1))
    flat = fp.flatten(model)
    with pytest.raises(RuntimeError, match=r"\.tensors"):
        _ = flat.tensor
    assert [(tensor.dtype, len(tensor)) for tensor in flat.tensors] == [(torch.float32, 6), (torch.float16, 3)]
    for value, tensor in enumerate(flat.tensors):
        tensor.fill_(value)
    assert flat.to_vector().tolist() == [0] * 4 + [1] * 3 + [0] * 2


def test_parameters_that_share_memory_keep_sharing_it(device):
    model = overlapping(device)
    flat = fp.flatten(model)
    assert flat.tensor[:10].tolist() == list(range(10))
    for value in (-1, -2):
        model.low.data[1, 1] = value
        assert model.high[0] == model.turned[1, 1] == value
        flat.release()


def test_a_slice_with_gaps_keeps_its_strides():
    model = nn.ParameterList([torch.ones(3, 4)[:, ::2]])
    assert fp.flatten(model).add_(1).tensor.tolist() == [2, 0] * 5 + [2] and model[0].stride() == (4, 2)


def _shared_with_a_frozen_weight(model):
    model.register_parameter("frozen", nn.Parameter(model[2].weight.data[1], requires_grad=False))


def _created_in_inference_mode(model):
    with torch.inference_mode():
        model[2].weight = nn.Parameter(torch.ones(3, 8))


OBSTACLES = {
    "another FlatParams": lambda model: fp.flatten([model[2].weight]),
    "between processes": lambda model: model[2].weight.share_memory_(),
    "not flattened with it": _shared_with_a_frozen_weight,
    "inference mode": _created_in_inference_mode,
}


@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.parametrize("named", [lambda model: model, nn.Module.named_parameters])
def test_what_must_not_move_stays_put_and_only_tensor_raises(reason, named):
    model = mlp()
    _keep = OBSTACLES[reason](model)
    address, expected = model[2].weight.data_ptr(), joined(trainable(model)) + 1
    flat = fp.flatten(named(model)).add_(1)
    flat[flat.index({"2.weight": 0, "0.bias": 0})] *= 1
    assert_same(flat.snapshot().tensor, expected)
    moved = addresses(model)
    with pytest.raises(RuntimeError, match=f"'2.weight' .*{reason}"):
        _ = flat.tensor
    assert fp.flatten(named(model)) is flat and addresses(model) == moved and address in moved


def test_share_memory_after_flattening():
    model = mlp()
    flat, before = fp.flatten(model), state_of(model)
    model.share_memory()
    assert_same(model, before)
    flat.fill_(2)
    assert all(p.is_shared() and p.eq(2).all() for p in model.parameters())
    with pytest.raises(RuntimeError, match="'0.weight' lies in memory shared"):
        _ = flat.tensor


def test_only_flatten_moves_parameters():
    models = [mlp(), mlp()]
    flat = fp.flatten(models[0])
    models[0].double()
    before = list(map(addresses, models))
    fp.average(models, out=models[1])
    flat.add_(models[1]).swap_(flat.clone()).restore(flat.snapshot()).select("0.*").zero_()
    assert list(map(addresses, models)) == before


def test_release_gives_ordinary_storage_and_frees_the_parameters_for_another():
    model = mlp()
    flat, before = fp.flatten(model), state_of(model)
    held = flat.tensor
    flat.release()
    assert all(p.untyped_storage().resizable() and p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    assert_same(model, before)
    assert flat.fill_(1).sum() == 75
    for call in (lambda: flat.tensor, held.zero_):
        with pytest.raises(RuntimeError, match="released|moved"):
            call()
    assert fp.flatten(model[0]).tensor.sum() == 48
    assert fp.flatten(model).tensor.sum() == 75


@pytest.mark.parametrize(
    "leave", [nn.Module.half, lambda model: model.load_state_dict(mlp().state_dict(), assign=True)]
)
def test_a_buffer_that_the_model_has_left_is_freed(leave):
    model = mlp()
    flat = fp.flatten(model)
    flat.tensor.add_(1)
    buffer = weakref.ref(flat._packing.home.buffers[0].untyped_storage())
    leave(model)
    flat.add_(1)
    assert buffer() is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA reserves more address space than the limit set here")
def test_a_failed_allocation_names_a_parameter_and_changes_nothing():
    # An expanded tensor costs nothing where it lies, but its copy is dense.
    model = nn.ParameterDict({"small": torch.ones(2), "huge": torch.ones(1, dtype=torch.float64).expand(2**34)})
    flat, before = fp.flatten(model), addresses(model)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (2**37, limits[1]))
    try:
        with pytest.raises(MemoryError, match="'huge' is the largest"):
            flat.snapshot()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert addresses(model) == before


def test_flatten_that_runs_out_of_memory_moves_nothing(monkeypatch):
    model, empty = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 9).double()), torch.empty

    def scarce(*size, **options):
        if options.get("dtype") == torch.float64 and size != (0,):
            raise RuntimeError("DefaultCPUAllocator: not enough memory")
        return empty(*size, **options)

    before = addresses(model)
    monkeypatch.setattr(torch, "empty", scarce)
    with pytest.raises(MemoryError, match="'1.weight' is the largest"):
        fp.flatten(model)
    assert addresses(model) == before


_PEAK = """
import torch, flatparams as fp

def memory(field):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(field))

fp.flatten(torch.nn.Linear(200, 200))
# Freeing a large block, as loading a checkpoint does, makes glibc serve smaller ones from its heap.
torch.ones(6 << 20)
for align in (0, 64):
    model = torch.nn.ParameterList(torch.ones((1 << 20) + 1) for _ in range(48))
    open("/proc/self/clear_refs", "w").write("5")
    before = memory("VmRSS")
    fp.flatten(model, align=align)
    print((memory("VmHWM") - before) / model[0].nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_flattening_raises_peak_memory_by_about_the_largest_tensor():
    run = subprocess.run([sys.executable, "-c", _PEAK], capture_output=True, text=True, check=False)
    if "clear_refs" in run.stderr:
        pytest.skip("the kernel does not reset a process's peak")
    assert run.returncode == 0, run.stderr
    # In tensors of 4 MB, of which the model has 48. A huge page is half of one.
    assert max(map(float, run.stdout.split())) < 3


# Savers


def test_torch_save_of_one_layer_is_as_small_as_before():
    model, sizes = nn.Sequential(nn.Linear(2, 2), nn.Linear(200, 200)), []
    for _ in range(2):
        torch.save(model[0].state_dict(), file := io.BytesIO())
        sizes.append(len(file.getvalue()))
        fp.flatten(model)
    assert sizes[0] == sizes[1]


def test_a_pickled_model_does_not_need_this_library():
    model = mlp()
    fp.flatten(model).add_(model)
    torch.save(model, file := io.BytesIO())
    assert b"flatparams." not in file.getvalue() and b"flatparams\n" not in file.getvalue()


def test_safetensors_saves_and_loads_the_same_file(tmp_path):
    model, other = Tied(), Tied()
    safetensors.torch.save_model(model, tmp_path / "plain")
    flats = fp.flatten(model), fp.flatten(other)
    safetensors.torch.save_model(model, tmp_path / "flat")
    assert (tmp_path / "flat").read_bytes() == (tmp_path / "plain").read_bytes()
    safetensors.torch.load_model(other, tmp_path / "flat")
    assert_same(flats[1].tensor.clone(), flats[0].to_vector())


def test_accelerate_saves_every_tensor(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = accelerator.prepare(convnet())
    accelerator.save_state(tmp_path / "plain")
    flat, before = fp.flatten(model), state_of(model)
    accelerator.save_state(tmp_path / "flat")
    plain, saved = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "flat"))
    assert saved == plain
    flat.zero_()
    accelerator.load_state(tmp_path / "flat")
    assert_same(model, before)


def test_transformers_saves_and_resizes_tied_embeddings(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "plain")
    flat = fp.flatten(model)
    model.save_pretrained(tmp_path / "flat")
    plain, saved = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "flat"))
    assert saved == plain
    count = len(flat.tensor)
    model.resize_token_embeddings(13, mean_resizing=False)
    assert flat.fill_(1).tensor.add_(1).numel() == count + 8
    assert model.lm_head.weight.tolist() == [[2] * 4] * 13


def test_record_stream_passes_over_what_is_not_on_a_gpu():
    flat = fp.flatten(convnet()).fill_(1)
    for vector in (flat, flat.grad, flat.snapshot(), flat.select("0.*")):
        vector.record_stream(None)
    assert flat.sum() == flat.numel()


# On a GPU


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_tensor_on_a_gpu_is_aligned_to_16_bytes(dtype):
    model = bag((3,), (), (7,), dtype=dtype, device="cuda")
    check_gaps(model, fp.flatten(model), 16)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("named", [lambda model: model, nn.Module.named_parameters])
def test_a_cudnn_rnn_keeps_its_block(named):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4, 2), "out": nn.Linear(4, 1)}).cuda()
    before, x = addresses(model.rnn), torch.randn(5, 2, 3, device="cuda")
    flat = fp.flatten(named(model))
    model.out(model.rnn(x)[0]).sum().backward()
    expected = flat.to_vector() - flat.grad.to_vector()
    assert_same(flat.sub_(flat.grad).to_vector(), expected)
    assert not flat.zero_().norm() and not model.rnn(x)[0].any() and addresses(model.rnn) == before
    with pytest.raises(RuntimeError, match="'rnn.weight_ih_l0' lies in a block that cuDNN"):
        _ = flat.tensor


@pytest.mark.cuda
def test_a_model_moved_to_a_gpu_after_flattening():
    model = mlp()
    flat = fp.flatten(model)
    snapshot, where = flat.snapshot(), flat.index({"0.bias": [1, 2]})
    model.cuda()
    assert flat.zero_().tensor.is_cuda and flat[where].is_cuda
    assert_same(flat.restore(snapshot).to_vector(), snapshot.tensor)


@pytest.mark.cuda
def test_an_offloaded_snapshot_is_pinned_and_complete_when_it_is_returned():
    model = nn.Sequential(nn.Linear(2049, 2049), nn.BatchNorm1d(3)).cuda()
    flat, before = fp.flatten(model), state_of(model)
    snapshot = flat.snapshot(device="cpu")
    assert all(buffer.is_pinned() for buffer in snapshot._whole.buffers)
    for value in (1, 2):
        torch.cuda._sleep(10_000_000)
        assert flat.fill_(value).snapshot(out=snapshot)["0.weight"].eq(value).all()
    flat.restore(snapshot.copy_(before))
    snapshot.zero_()
    assert_same(model, before)


@pytest.mark.cuda
@pytest.mark.parametrize("take", [lambda flat: flat, lambda flat: flat.tensor])
def test_memory_in_use_on_a_side_stream_is_not_reused_after_record_stream(take):
    model, side = bag((1 << 22,), (1 << 22,), device="cuda"), torch.cuda.Stream()
    flat = fp.flatten(model).fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ones(1 << 23, device="cuda").sum()
        torch.cuda._sleep(1_000_000_000)
        total = flat.tensor.sum()
    take(flat).record_stream(side)
    del model, flat
    gc.collect()
    torch.zeros(1 << 23, device="cuda")
    torch.cuda.synchronize()
    assert total == 1 << 23


def _add_one(parameter):
    parameter.add_(1)
    torch.cuda.synchronize()


@pytest.mark.cuda
def test_cuda_ipc_works_after_release():
    model = bag((5,), (7,), device="cuda")
    flat = fp.flatten(model).zero_()
    flat.release()
    torch.cuda.synchronize()
    child = torch.multiprocessing.get_context("spawn").Process(target=_add_one, args=(model[1].detach(),))
    child.start()
    child.join()
    assert child.exitcode == 0 and flat.sum() == 7


@pytest.mark.parametrize("at_first", [False, True])
def test_a_kept_tensor_does_not_hold_back_a_model_that_is_frozen_or_unfrozen(at_first):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].requires_grad_(at_first)
    old, before = fp.flatten(model).tensor, state_of(model)
    model[0].requires_grad_(not at_first)
    new = fp.flatten(model).tensor
    assert_same(state_of(model), before)
    new.fill_(3)
    assert_same(joined(trainable(model)), torch.full((3 if at_first else 9,), 3.0))
    with pytest.raises(RuntimeError, match="has moved"):
        old.zero_()
