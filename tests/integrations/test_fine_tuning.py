"""distilgpt2, from the Hugging Face hub, fine-tunes under the Trainer with optimizers that factor or orthogonalize."""

import pytest
import torch
from support import assert_same

import flatparams as fp

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

MODEL = "distilbert/distilgpt2"
TEXT = "A buffer holds every weight of the model, and one kernel walks along it at each step of the run."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("Adafactor", {"lr": 2e-3}), ("MuonAdamW", {"lr": 0.02, "adamw_lr": 1e-4})]
)
def test_distilgpt2_learns_and_resumes_exactly(tmp_path, name, options):
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids)
    data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 16, 1)]

    def run(checkpoint):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        saving = {"save_strategy": "no"} if checkpoint else {"save_steps": 3}
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=5, per_device_train_batch_size=2, use_cpu=True, report_to="none", **saving
        )
        optimizer = getattr(fp.optim, name), {"params": model, "weight_decay": {"*.bias": 0.0, "*": 0.01}, **options}
        before = loss(model)
        transformers.Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer).train(checkpoint)
        assert loss(model) < 0.7 * before
        return model

    @torch.no_grad()
    def loss(model):
        return model.eval()(tokens[None], labels=tokens[None]).loss

    straight = run(None)
    assert_same(run(str(tmp_path / "checkpoint-3")), straight)
