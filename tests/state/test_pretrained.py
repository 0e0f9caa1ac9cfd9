"""`weights=` gives what `from_pretrained` gives, and `save_pretrained` what it loads."""

import json
import warnings

import peft
import pytest
import tiny
import torch
import transformers as hf
from models import logits_loss, tokens
from ranks import on_ranks
from reference import plan_of, sgd
from safetensors.torch import load_file, save_file
from tiers import quick_only

import loftnn
from loftnn import process_memory
from loftnn.errors import InputError

CUT = plan_of([9], [[1], [1]], 2)


def sample_for(name):
    torch.manual_seed(0)
    ids, targets = tokens(4)
    if name == "vit":
        return torch.randn(4, 3, 16, 16), torch.zeros(4, dtype=torch.long)
    return {"input_ids": ids, **({"decoder_input_ids": ids} if name == "t5" else {})}, targets


def start(model, name, weights, plan=None, **options):
    sample = sample_for(name)
    return loftnn.Trainer(
        model, logits_loss, sgd, sample=sample, plan=plan, weights=weights, **options
    )


def loaded(name, folder, kind=None, dtype=torch.float32, adapt=lambda model: model, **options):
    config = hf.AutoConfig.from_pretrained(folder, **options)
    model = tiny.on_meta(kind or tiny.auto(name), config, adapt, dtype=dtype)
    with start(model, name, str(folder)) as trainer:
        return trainer.state_dict(), model


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize("name", quick_only(["vit", "mixtral"], list(tiny.CONFIGS)))
def test_a_saved_folder_loads_and_saves_as_transformers_does_it(name, tmp_path):
    tiny.model(name).to(torch.bfloat16).save_pretrained(tmp_path / "in", max_shard_size="9KB")
    stale = {
        key: value + 1
        for file in tmp_path.glob("in/*tensors")
        for key, value in load_file(file).items()
    }
    save_file(stale, tmp_path / "in" / "model-00099-of-00099.safetensors")
    expected = tiny.auto(name).from_pretrained(tmp_path / "in", dtype=torch.float32)
    model = tiny.on_meta(tiny.auto(name), expected.config)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trainer = start(model, name, tmp_path / "in")
    with trainer:
        assert_same(trainer.state_dict(), expected.state_dict())
        assert_same(model.named_buffers(), expected.named_buffers())
        trainer.save_pretrained(tmp_path / "ours")
    expected.save_pretrained(tmp_path / "theirs")
    assert_same(*(load_file(tmp_path / who / "model.safetensors") for who in ("ours", "theirs")))
    assert_same(
        tiny.auto(name).from_pretrained(tmp_path / "ours").state_dict(), expected.state_dict()
    )


def test_a_gpt2_without_its_prefix_loads(tmp_path):
    (expected := tiny.model("gpt2")).transformer.save_pretrained(tmp_path)
    assert "wte.weight" in load_file(tmp_path / "model.safetensors")
    assert_same(loaded("gpt2", tmp_path)[0], expected.state_dict())


def test_tied_names_with_other_values_are_untied(tmp_path):
    tiny.save("t5", tmp_path)
    rewrite(tmp_path, lambda stored: {**stored, "lm_head.weight": stored["shared.weight"] * 2})
    found, model = loaded("t5", tmp_path)
    assert_same(found, tiny.auto("t5").from_pretrained(tmp_path).state_dict())
    assert model.lm_head.weight is not model.shared.weight is model.encoder.embed_tokens.weight


def test_a_new_head_is_initialised_and_named(tmp_path):
    expected = tiny.model("vit").state_dict()
    with pytest.warns(UserWarning, match="classifier.weight, classifier.bias. These are new"):
        found, _ = loaded("vit", tiny.save("vit", tmp_path), num_labels=50)
    assert (
        0.1 < found.pop("classifier.weight").std() < 0.3 and not found.pop("classifier.bias").any()
    )
    assert_same(
        found, {name: value for name, value in expected.items() if "classifier" not in name}
    )


def lora(**options):
    settings = {"r": 4, "target_modules": "all-linear", **options}
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**settings))


def test_adapters_start_as_peft_starts_them(tmp_path):
    adapt = lora(task_type="SEQ_CLS")
    with pytest.warns(UserWarning, match="pooler.dense.weight.*classifier.weight|no place for cls"):
        found, _ = loaded(
            "bert", tiny.save("bert", tmp_path), hf.AutoModelForSequenceClassification, adapt=adapt
        )
    expected = adapt(hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)).state_dict()
    for name, value in found.items():
        if "lora_A" in name:  # uniform, up to one over the root of the inputs
            assert 0.8 < value.abs().max() * value.shape[1] ** 0.5 <= 1
        elif "modules_to_save" in name:
            assert torch.equal(
                value, found[name.replace("modules_to_save.default", "original_module")]
            )
        elif "pooler" not in name and "classifier" not in name:
            assert torch.equal(value, expected[name]), name


def test_what_would_load_wrongly_is_refused(tmp_path):
    def refused(message, **options):
        with pytest.raises(InputError, match=message):
            loaded("llama", tmp_path, **options)

    tiny.save("llama", tmp_path)
    refused(r"'model.embed_tokens.weight' is \[260, 16\]", vocab_size=300)
    refused("only plain LoRA", adapt=lora(init_lora_weights="eva"))
    rewrite(tmp_path, lambda stored: {k: v.to(torch.float8_e4m3fn) for k, v in stored.items()})
    refused("is quantized")
    rewrite(tmp_path, lambda stored: {f"other.{k}": v for k, v in stored.items()})
    refused("lacks 21 of the model's tensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused("holds no safetensors file")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "../b"}})
    )
    refused("does not list the files beside it")


@pytest.mark.slow
def test_one_rank_has_the_files_and_a_second_run_sends_nothing(tmp_path):
    expected = tiny.model("llama", hidden_size=64).to(torch.bfloat16)
    expected.generation_config.max_new_tokens = 7
    expected.save_pretrained(tmp_path / "rank-1" / "saved")
    plan = plan_of([9], [[1], [1, 1]], 2)

    @on_ranks(3)
    def sent(rank):
        tiny.own_machine(tmp_path, rank)
        taken, counts = tiny.count_sent_bytes(), []
        for run in range(3):
            if (run, rank) == (2, 2):
                max(
                    tmp_path.glob("rank-2/cache/weights/*tensors"), key=lambda f: f.stat().st_size
                ).write_text("torn")
            model = tiny.on_meta(tiny.auto("llama"), expected.config, dtype=torch.float32)
            taken()
            with start(model, "llama", "saved", plan) as trainer:
                counts.append(taken())
                assert model.generation_config.max_new_tokens == 7
                assert_same(trainer.state_dict(), expected.float().state_dict())
        return counts

    table = expected.lm_head.weight.numel() * 2  # both stages need it
    stored = sum(parameter.numel() * 2 for parameter in expected.parameters())
    assert sent[0] == sent[2] == [0, 0, 0] and sent[1][1] == 0
    assert stored + table <= sent[1][0] < 1.15 * (stored + table)
    assert table <= sent[1][2] < 1.1 * table


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_a_cut_model_saves_what_loads_with_the_same_outputs(adapted, tmp_path):
    folder, (inputs, targets) = tiny.save("llama", tmp_path / "in"), sample_for("llama")

    @on_ranks(2)
    def logits(rank):
        tiny.own_machine(tmp_path, rank)
        config = hf.AutoConfig.from_pretrained(folder)
        model = tiny.on_meta(tiny.auto("llama"), config, lora() if adapted else lambda m: m)
        with start(model, "llama", "in", CUT) as trainer:
            trainer.step(inputs, targets)
            trainer.save_pretrained("out")
            with pytest.raises(loftnn.LoftError, match="Cannot write"):
                trainer.save_pretrained("out/README.md/x" if adapted else "out/config.json")
            return trainer.predict(inputs).logits

    before = tiny.auto("llama").from_pretrained(folder)
    assert not torch.allclose(before(**inputs).logits, logits[0], atol=1e-4)
    if adapted:
        after = peft.PeftModel.from_pretrained(before, tmp_path / "out")
    else:
        after = tiny.auto("llama").from_pretrained(tmp_path / "out")
    torch.testing.assert_close(after(**inputs).logits, logits[0])
    assert not (tmp_path / "rank-1" / "out").exists()


@pytest.mark.hub
def test_under_a_limit_too_small_for_the_weights_all_stays_within_it(tmp_path):
    name, kind = "google-bert/bert-base-uncased", hf.AutoModelForMaskedLM
    config, (inputs, targets) = hf.AutoConfig.from_pretrained(name), sample_for("bert")
    weights_bytes = sum(weight.nbytes for weight in tiny.on_meta(kind, config).parameters())

    @on_ranks(3)
    def logits(rank):
        tiny.own_machine(tmp_path, rank)
        model, cpu = tiny.on_meta(kind, config).requires_grad_(False), torch.device("cpu")
        model.bert.encoder.layer[11].requires_grad_()
        limit = process_memory.held_bytes(cpu) + weights_bytes
        plan = plan_of(["bert.encoder.layer.2", "bert.encoder.layer.10"], [[1], [1], [1]], 2)
        with start(model, "bert", name, plan) as trainer:
            trainer.step(inputs, targets)
            trainer.save("run"), trainer.load("run"), trainer.save_pretrained("out")
            assert process_memory.peak_bytes(cpu) < limit
            return trainer.predict(inputs).logits.numpy()

    saved = kind.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved(**inputs).logits, torch.tensor(logits[0]), rtol=0, atol=1e-3)
