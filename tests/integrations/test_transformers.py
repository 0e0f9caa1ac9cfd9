"""A script for `transformers.Trainer` gives its one-process results with one import changed."""

import peft
import pytest
import tiny
import torch
import transformers as hf
from ranks import on_ranks
from reference import plan_of
from safetensors.torch import load_file
from tiers import long

from loftnn.errors import InputError
from loftnn.integrations.transformers import Trainer

FIGURES = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy")


def examples(count, classify):
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(3, 260, (4 + n % 7,), generator=generator).tolist() for n in range(count)]
    return [{"input_ids": row, **({"label": row[0] % 2} if classify else {})} for row in rows]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def script(kind, model, out, resume=None, own=None, tokenizer=None, **arguments):
    """Gives the figures that it has logged, by step and name, and the trainer."""
    classify, tokenizer = "Classification" in str(model), tokenizer or tiny.tokenizer()
    arguments = {
        "per_device_train_batch_size": 6,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        **arguments,
    }
    trainer = kind(
        model,
        hf.TrainingArguments(str(out), use_cpu=True, disable_tqdm=True, **arguments),
        None if classify else hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        examples(29, classify),
        examples(11, classify),
        tokenizer,
        compute_metrics=accuracy if classify else None,
        **(own or {}),
    )
    trainer.train(resume)
    trainer.evaluate()
    logged = enumerate(trainer.state.log_history)
    return {(n, k): float(v) for n, log in logged for k, v in log.items() if k in FIGURES}, trainer


def assert_close(found, expected, tolerance=2e-4):
    assert found == pytest.approx(expected, rel=tolerance, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, long(True)], ids=["all weights", "lora"])
def test_a_language_model_logs_and_saves_as_in_one_process_also_after_a_resume(adapted, tmp_path):
    def new_model():
        model = tiny.model("llama")
        settings = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, settings) if adapted else model

    expected, plain = script(hf.Trainer, new_model(), tmp_path / "plain")
    weights = plain.model.state_dict()

    @on_ranks(3)
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        plan = {"plan": plan_of([9], [[1], [2, 1]], 2)}
        for resume in (None, "ours/checkpoint-4", "plain/checkpoint-2"):
            found, trainer = script(Trainer, model := new_model(), "ours", resume, plan)
            assert_close(found, expected)
            assert len(trainer.plan.stages) == 2
            torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=2e-4)

    assert not list((tmp_path / "rank-1").glob("ours/*"))
    file = f"checkpoint-6/{'adapter_' * adapted}model.safetensors"
    saved = [load_file(tmp_path / who / file) for who in ("ours", "plain")]
    torch.testing.assert_close(*saved, rtol=0, atol=2e-4)
    resumed = script(
        hf.Trainer, new_model(), tmp_path / "back", str(tmp_path / "ours/checkpoint-4")
    )
    assert_close(resumed[0], expected)


def with_class_weights(kind):
    class Weighted(kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            weights = torch.tensor([1.0, 3.0])
            loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weights)
            return (loss, outputs) if return_outputs else loss

    return Weighted


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bf16"])
def test_a_classifier_with_its_own_loss_metrics_and_callbacks_ends_with_its_best(bf16, tmp_path):
    def run(kind, out, **own):
        model = tiny.model("bert", hf.AutoModelForSequenceClassification)
        own["callbacks"] = [hf.EarlyStoppingCallback(2, 10.0)]
        options = {"load_best_model_at_end": True, "num_train_epochs": 6, "bf16": bf16}
        options["greater_is_better"] = True  # so that the best is not the last
        found, trainer = script(with_class_weights(kind), model, out, None, own, **options)
        return found, trainer.state.global_step, trainer.predict(examples(5, True)).predictions

    expected, steps, logits = run(hf.Trainer, tmp_path / "plain")
    assert steps < 18

    @on_ranks(3)
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        found = run(Trainer, "ours", plan=plan_of([9], [[1, 1], [1]], 2) if bf16 else None)
        assert_close(found[0], expected, 0.1 if bf16 else 2e-4)
        torch.testing.assert_close(found[1:], (steps, logits), rtol=0, atol=0.05 if bf16 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", [{"label_smoothing_factor": 0.1}, {"gradient_checkpointing": True}]
)
def test_usual_options_keep_their_meaning_and_the_saved_folder_is_there_at_once(option, tmp_path):
    expected, _ = script(hf.Trainer, tiny.model("llama"), tmp_path, max_steps=2, **option)

    @on_ranks(2)
    def _(rank):
        plan = {"plan": plan_of(["model.layers.1"], [[1], [1]], 2)}
        found, trainer = script(
            Trainer, tiny.model("llama"), tmp_path, None, plan, max_steps=2, **option
        )
        assert_close(found, expected)
        trainer.save_model(tmp_path / "final")
        assert (tmp_path / "final" / "training_args.bin").exists()


@pytest.mark.parametrize(
    "arguments", [{"auto_find_batch_size": True}, {"torch_compile": True}, {"optim": "lomo"}]
)
def test_an_argument_that_cannot_be_honoured_is_named(arguments, tmp_path):
    with pytest.raises(InputError, match=f"cannot honour {min(arguments)}"):
        script(Trainer, tiny.model("llama"), tmp_path, **arguments)


@pytest.mark.hub
@pytest.mark.long
def test_distilgpt2_gives_its_one_process_losses_on_three_ranks(tmp_path):
    def run(kind, out, resume=None, **own):
        name, still = "distilbert/distilgpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model, tokenizer = (
            hf.AutoModelForCausalLM.from_pretrained(name, **still),
            hf.AutoTokenizer.from_pretrained(name),
        )
        tokenizer.pad_token = tokenizer.eos_token
        options = {"max_steps": 3, "learning_rate": 5e-5, "eval_strategy": "no"}
        return script(kind, model, out, resume, own, tokenizer, **options)[0]

    (expected,) = on_ranks(1)(lambda _: run(hf.Trainer, tmp_path / "plain"))

    @on_ranks(3)
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        plan = plan_of(["transformer.h.2", "transformer.h.4"], [[1], [1], [1]], 2)
        for resume in (None, "ours/checkpoint-2"):
            assert_close(run(Trainer, "ours", resume, plan=plan), expected)


def test_with_a_token_the_arguments_start_no_group_and_the_result_is_the_same(tmp_path):
    options = {"num_train_epochs": 1, "save_strategy": "no"}
    expected, _ = script(hf.Trainer, tiny.model("llama"), tmp_path / "plain", **options)

    @on_ranks(2, LOFTNN_TOKEN="0123456789abcdef" * 4)
    def _(rank):
        plan = {"plan": plan_of([9], [[1], [1]], 2)}
        found, _ = script(Trainer, tiny.model("llama"), tmp_path / "ours", None, plan, **options)
        assert_close(found, expected)
        assert not torch.distributed.is_initialized()
