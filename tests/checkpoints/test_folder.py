import json
import random
import re
import shutil

import pytest
import torch
from files import mean, refused, save, save_all, states, tree
from safetensors.torch import load_file
from support import assert_same

import flatparams as fp
from flatparams.checkpoints import folder

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def gpt2(transformers, **options):
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))


def bert(transformers, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=11, **sizes, **options))
    torch.nn.init.normal_(model.cls.predictions.decoder.bias)
    return model


def loaded(model, path):
    found, report = type(model).from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return found


def sharded(state, path):
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(state)}
    for file in set(places.values()):
        save({name: value for name, value in state.items() if places[name] == file}, path / file)
    (path / INDEX).write_text(json.dumps({"weight_map": places}))
    return path


def test_folders_sharded_in_any_way_load_with_from_pretrained(tmp_path, transformers, monkeypatch):
    models, paths = [gpt2(transformers) for _ in range(3)], [tmp_path / name for name in "abc"]
    models[0].save_pretrained(paths[0], max_shard_size=1500)
    models[1].save_pretrained(paths[1])
    models[2].config.save_pretrained(paths[2])
    save({f"_orig_mod.{name}": value for name, value in models[2].state_dict().items()}, paths[2] / "pytorch_model.bin")
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")]).save_pretrained(paths[0])
    left = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin", "tf_model.h5"}
    for name in left:
        (paths[0] / name).write_text("{}")
    monkeypatch.setattr(folder, "MAX_SHARD", 1000)
    out = fp.checkpoints.average(paths, tmp_path / "new" / "out", dtype="bfloat16").path
    assert_same(loaded(models[0], out), mean([model.state_dict() for model in models], dtype=torch.bfloat16))
    assert transformers.AutoTokenizer.from_pretrained(out)("abb").input_ids == [2, 1]
    assert (out / INDEX).exists() and not left & {path.name for path in out.iterdir()}
    assert_same(loaded(models[2], fp.checkpoints.average(paths[2], tmp_path / "converted").path), models[2])


@pytest.mark.parametrize("make", [gpt2, bert])
@pytest.mark.parametrize("tied", [(True, False), (False, True), (True, True)])
def test_the_config_agrees_with_the_output_layer(tmp_path, transformers, make, tied):
    models, paths = [make(transformers, tie_word_embeddings=each) for each in tied], [tmp_path / "a", tmp_path / "b"]
    for model, path in zip(models, paths):
        model.save_pretrained(path)
    found = loaded(models[0], fp.checkpoints.average(paths, tmp_path / "out").path)
    assert found.config.tie_word_embeddings == all(tied)
    assert_same(found, mean([model.state_dict() for model in models]))


def test_a_missing_output_layer_is_not_guessed(tmp_path):
    embedding = {"embed_tokens.weight": torch.ones(3, 2)}
    paths = [tmp_path / "a", tmp_path / "b"]
    save(embedding, paths[0] / "model.safetensors")
    save(embedding | {"lm_head.weight": torch.ones(3, 2)}, paths[1] / "model.safetensors")
    for path in paths:
        (path / "config.json").write_text('{"tie_word_embeddings": false}')
    refused(paths, tmp_path, "lacks 'lm_head.weight'")
    (paths[0] / "config.json").write_text('{"is_encoder_decoder": true}')
    refused(paths, tmp_path, "encoder-decoder")
    (paths[0] / "config.json").write_text('{"quantization_config": {"quant_method": "new"}}')
    refused(paths, tmp_path, "quantized")


def test_a_snapshot_in_the_hubs_cache_is_all_links(tmp_path):
    state = states(1)[0]
    blobs, snapshot = sharded(state, tmp_path / "blobs"), tmp_path / "snapshots" / "0a1b"
    (blobs / "vocab.txt").write_text("é\n", encoding="utf-8")
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(number)).name}")
    out = fp.checkpoints.average([snapshot, snapshot / INDEX], tmp_path / "out").path
    assert_same(load_file(out / "model.safetensors"), state)
    assert not (out / "vocab.txt").is_symlink() and (out / "vocab.txt").read_text(encoding="utf-8") == "é\n"


def test_the_layers_in_a_sentence_transformers_subfolders_are_averaged(tmp_path):
    contents, paths = states(4), [tmp_path / "a", tmp_path / "b"]
    for path, body, dense in zip(paths, contents, contents[2:]):
        save(body, path / "model.safetensors")
        save(dense, path / "2_Dense" / "pytorch_model.bin")
        (path / "1_Pooling").mkdir()
        (path / "1_Pooling" / "config.json").write_text("{}")
        (path / "modules.json").write_text(
            json.dumps([{"path": sub} for sub in ("", "1_Pooling", "2_Dense", "3_Norm")])
        )
    out = fp.checkpoints.average(paths, tmp_path / "out").path
    assert_same(load_file(out / "model.safetensors"), mean(contents[:2]))
    assert_same(load_file(out / "2_Dense" / "model.safetensors"), mean(contents[2:]))
    assert (out / "1_Pooling" / "config.json").exists()


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ('{"weight_map": {"0.bias": "../in0.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"0.bias": "..\\\\in0.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"0.bias": "FOLDER/in0.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"0.bias": "part-7.safetensors"}}', "which is missing"),
        ('{"weight_map": {"other": "part-0.safetensors"}}', "no such tensor"),
        ('{"weight_map": {"0.bias": 3}}', "malformed"),
        ('{"weight_map": []}', "malformed"),
        ('{"weight_map": {', "malformed"),
        ("[]", "malformed"),
        ("", "malformed"),
        pytest.param("[" * 100_000, "nested more than 64", id="deep"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, index, cause):
    save_all(states(1), tmp_path)
    path = sharded(states(1)[0], tmp_path / "model")
    (path / INDEX).write_text(index.replace("FOLDER", tmp_path.as_posix()))
    refused([path], tmp_path, path / INDEX, cause, error=(ValueError, FileNotFoundError))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it(tmp_path, encoding):
    state = states(1)[0]
    path = sharded(state, tmp_path / "model")
    (path / INDEX).write_text((path / INDEX).read_text() + "\r\n", encoding=encoding)
    (path / "config.json").write_text('{\r\n"name": "é"\r\n}', encoding=encoding)
    out = fp.checkpoints.average([path], tmp_path / "out").path
    assert_same(load_file(out / "model.safetensors"), state)
    assert json.loads((out / "config.json").read_text(encoding="utf-8")) == {"name": "é"}


def test_replacing_a_folder_removes_its_old_weights_and_nothing_else(tmp_path):
    contents, run = states(), tmp_path / "run"
    paths = [sharded(state, run / f"checkpoint-{step}") for step, state in enumerate(contents[:2])]
    save(contents[2], run / "model-00001-of-00001.safetensors")
    (run / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(contents[2], "model-00001-of-00001.safetensors")}))
    save(contents[2], run / "mine.safetensors")
    before = tree(run)
    with pytest.raises(FileExistsError, match="--force"):
        fp.checkpoints.average(paths, run)
    fp.checkpoints.average(run, run, last=2, force=True)
    after = tree(run)
    assert {path.name for path in before.keys() - after.keys()} == {INDEX, "model-00001-of-00001.safetensors"}
    assert [path.name for path in after if after[path] != before.get(path)] == ["model.safetensors"]
    assert_same(dict(fp.checkpoints.open(run)), mean(contents[:2]))


def test_all_that_a_loader_needs_comes_along(tmp_path):
    contents, paths = states(4), [tmp_path / "a", tmp_path / "b"]
    for path, weights, head in zip(paths, contents, contents[2:]):
        save(weights, path / "own.safetensors")
        save(head, path / "value_head.pt")
        save({"Ethan": {"voice": torch.randn(1, 5)}}, path / "spk_dict.pt")
        (path / "config.json").write_text('{"transformers_weights": "own.safetensors"}')
        (path / "qformer_tokenizer").mkdir()
        for name in ("qformer_tokenizer/vocab.txt", "mel_filters.npy", "flax_model.msgpack", ".env"):
            (path / name).write_text(name)
    save(contents[0], paths[0] / "consolidated.safetensors")
    summary = fp.checkpoints.average(paths, tmp_path / "out")
    out, copied = summary.path, {"spk_dict.pt", "qformer_tokenizer/vocab.txt", "mel_filters.npy"}
    found = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert found == copied | {"config.json", "own.safetensors", "value_head.pt"}
    assert all((out / name).read_bytes() == (paths[0] / name).read_bytes() for name in copied)
    assert_same(load_file(out / "own.safetensors"), mean(contents[:2]))
    assert_same(torch.load(out / "value_head.pt"), mean(contents[2:]))
    assert "flax_model.msgpack, consolidated.safetensors" in summary.notes[-1]


def test_a_variant_loads_with_the_same_call(tmp_path, transformers, monkeypatch):
    models, paths = [gpt2(transformers).half() for _ in range(3)], [tmp_path / name for name in "abc"]
    models[0].save_pretrained(paths[0], variant="fp16", max_shard_size=1000)
    models[1].save_pretrained(paths[1])
    models[2].save_pretrained(paths[2])
    models[2].save_pretrained(paths[2], variant="fp16")
    monkeypatch.setattr(folder, "MAX_SHARD", 1000)
    expected = mean([model.state_dict() for model in models])
    for number, (inputs, variants) in enumerate([(paths, ["fp16"]), (paths[::-1], ["fp16", None])]):
        out = fp.checkpoints.average(inputs, tmp_path / str(number)).path
        assert (out / "model.safetensors.index.fp16.json").exists()
        for variant in variants:
            assert_same(type(models[0]).from_pretrained(out, variant=variant), expected)


def test_a_damaged_folder_is_combined_or_refused_in_one_line(tmp_path):
    path, chance = (
        sharded({"embed_tokens.weight": torch.ones(2, 2), "w": torch.ones(1)}, tmp_path / "a"),
        random.Random(0),
    )
    texts = {"config.json": {"vocab_size": 2, "text_config": {"rope_scaling": {"type": "x"}}, "id2label": {"0": "a"}}}
    texts |= {"tokenizer.json": {"model": {"vocab": {"a": 0}}, "added_tokens": [{"id": 1, "content": "b"}]}}
    texts |= {"modules.json": [{"path": ""}], "model_index.json": {"unet": ["diffusers", "UNet"]}}
    for name, value in texts.items():
        (path / name).write_text(json.dumps(value))
    other = shutil.copytree(path, tmp_path / "b")
    for _ in range(120):
        file = chance.choice((path, other)) / chance.choice([*texts, INDEX])
        whole = file.read_text()
        start, stop = chance.choice(list(re.finditer(r'"[^"]*"|\d+|\{[^{}]*\}|\[[^][]*\]', whole))).span()
        file.write_text(
            whole[:start] + chance.choice(["null", "-1", "[]", "{}", '"z"', "[[1]]", "1e99", ""]) + whole[stop:]
        )
        try:
            fp.checkpoints.average([path, other], tmp_path / "out", force=True)
        except (ValueError, OSError) as error:
            assert str(tmp_path) in str(error) and "\n" not in str(error)
        file.write_text(whole)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_whose_weights_are_a_distributed_checkpoint(tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    contents, loaded = states(2), {"model": states(1)[0], "lr": torch.zeros(1)}
    for step, state in enumerate(contents):
        dcp.save({"model": state}, checkpoint_id=tmp_path / f"checkpoint-{step}/pytorch_model_fsdp_0")
        dcp.save({"lr": torch.tensor([step + 1.0])}, checkpoint_id=tmp_path / f"checkpoint-{step}/optimizer_0")
    out = fp.checkpoints.average(tmp_path, tmp_path / "out", last=2).path
    for key, sub in (("model", "pytorch_model_fsdp_0"), ("lr", "optimizer_0")):
        dcp.load({key: loaded[key]}, checkpoint_id=out / sub)
    assert_same(loaded, {"model": mean(contents), "lr": torch.tensor([2.0])})


def test_a_network_in_a_file_that_is_named_like_a_trainers_state_is_combined(tmp_path):
    nets, folders = [torch.nn.Linear(2, 7) for _ in range(2)], [tmp_path / "a", tmp_path / "b"]
    for net, state, path in zip(nets, states(2), folders):
        save(state, path / "model.safetensors")
        save(net.state_dict(), path / "scheduler_net.pt")
        save(torch.optim.SGD(net.parameters()).state_dict(), path / "optimizer_net.pt")
    out = fp.checkpoints.average(folders, tmp_path / "out", resumable=False).path
    assert_same(dict(torch.load(out / "scheduler_net.pt")), mean([net.state_dict() for net in nets]))
    assert not (out / "optimizer_net.pt").exists()
