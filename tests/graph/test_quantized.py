"""Frozen weights in 8 and 4 bits, under LoRA."""

import json
from pathlib import Path

import models
import peft
import pytest
import tiny
import torch
import transformers as hf
from ranks import on_ranks
from reference import assert_same_gradients, owned, plan_of, sgd, trainer_for
from tiers import long
from torch.optim.lr_scheduler import StepLR

import loftnn
from loftnn.graph import quantized

pytestmark = pytest.mark.slow


def settings(kind):
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return hf.TorchAoConfig(Int8WeightOnlyConfig())
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    options = {"int8": {"load_in_8bit": True}, "nf4": four}
    return hf.BitsAndBytesConfig(**options.get(kind, {**four, "bnb_4bit_use_double_quant": True}))


def task_for(kind, folder):
    options = {"quantization_config": settings(kind), "device_map": "cpu"} if kind else {}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return models.hugging_face(peft.get_peft_model(model, adapter).train(), 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(
        "llama", tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=64
    )


@pytest.mark.parametrize("kind", ["int8", long("nf4"), "nested nf4", "torchao"])
def test_a_quantized_model_trains_in_stages_as_in_one_process(kind, folder, tmp_path):
    @on_ranks(2)
    def _(rank):
        task, twin = task_for(kind, folder), task_for(kind, folder).model
        (expected := task.loss_fn(twin(**task.inputs), task.targets)).backward()
        plan = plan_of(["base_model.model.model.layers.1"], [[1], [1]], 2)
        with trainer_for(task, plan) as trainer:
            trainer.save(tmp_path / "run")
            for _ in range(2):
                trainer.evaluate(task.inputs, task.targets)
                assert trainer.step(task.inputs, task.targets) == pytest.approx(
                    expected.item(), 1e-5
                )
                trained = [(name, p) for name, p in owned(trainer) if p.requires_grad]
                assert_same_gradients(trained, twin, rtol=1e-3, atol=1e-5)
                trainer.load(tmp_path / "run")
            trainer.save_pretrained(tmp_path / "adapter")
            found, plain = trainer.state_dict(), twin.state_dict()
            assert found.keys() == plain.keys()
            for name in plain if kind != "torchao" else ():
                assert torch.equal(found[name], plain[name]), name

    task = task_for(kind, folder)
    kinds, before = [*map(type, task.model.parameters())], task.model(**task.inputs).logits
    with trainer_for(task, None, lambda named: torch.optim.SGD(named, lr=0)) as trainer:
        trainer.step(task.inputs, task.targets)
    assert sorted(map(str, kinds)) == sorted(str(type(p)) for p in task.model.parameters())
    assert torch.equal(task.model(**task.inputs).logits, before)


def test_the_planner_counts_the_real_bytes(folder):
    def planned_bytes(kind):
        task = task_for(kind, folder)
        with trainer_for(task, loftnn.PlanOptions(memory_limit="8 GiB"), sgd) as trainer:
            return trainer._engine.planner.cost_model.costs.sizes.parameters.sum()

    count, rows = 2 * 7 * 64 * 64, 2 * 7 * 64
    rest = planned_bytes(None) - 4 * count
    assert planned_bytes("int8") == planned_bytes("torchao") == rest + count + 4 * rows
    assert planned_bytes("nf4") == rest + count / 2 + 4 * count / 64 + 14 * 64


@pytest.mark.parametrize(("bits", "kind"), [(4, "nf4"), (8, "torchao")])
def test_a_model_on_meta_is_quantized_as_its_weights_arrive(bits, kind, folder):
    task = task_for(kind, folder)
    with task.model.disable_adapter():
        expected = task.model(**task.inputs).logits
    task.model = tiny.on_meta(hf.AutoModelForCausalLM, hf.AutoConfig.from_pretrained(folder))
    for layer in task.model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            quantized.quantize_on_arrival(layer, bits)
    with trainer_for(task, None, weights=folder) as trainer:
        found = trainer.predict(task.inputs).logits
    assert (found - expected).norm() < (1e-5 if bits == 4 else 0.05) * expected.norm()


def test_a_checkpoint_without_scales_still_loads(folder, tmp_path):
    """Releases up to 4f7619c stored the integers of NF4 alone."""
    from loftnn.state.checkpoint import _seal

    task = task_for("nf4", folder)
    with trainer_for(task, None, scheduler=lambda built: StepLR(built, 1)) as trainer:
        trainer.step(task.inputs, task.targets)
        expected = trainer.evaluate(task.inputs, task.targets)
        trainer.save(tmp_path)
        manifest = json.loads((file := Path(tmp_path, "checkpoint.json")).read_text())
        del manifest["sha256"]
        for part in ("model", "state_dict", "entries"):
            manifest[part] = {k: v for k, v in manifest[part].items() if quantized.SCALES not in k}
        for facts in manifest["entries"].values():
            facts.pop("digest", None)
        file.write_text(json.dumps({**manifest, "sha256": _seal(manifest)}))
        trainer.step(task.inputs, task.targets)
        trainer.accumulate(task.inputs, task.targets)
        trainer.load(tmp_path)
        assert not trainer._accumulated
        assert trainer.evaluate(task.inputs, task.targets) == expected
