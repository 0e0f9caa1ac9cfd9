"""`generate` on a cut model gives the plain model's tokens."""

import copy

import models
import pytest
import tiny
import torch
import transformers as hf
from ranks import on_ranks
from reference import plan_of, sgd, trainer_for
from tiers import long

import loftnn
from loftnn.errors import InputError


def trainer_of(model, ids, plan, **options):
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    options = {"sample": (inputs, ids), **options}
    return loftnn.Trainer(model.train(), models.logits_loss, sgd, plan=plan, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", long("t5")])
def test_greedy_sampled_and_beam_tokens_are_the_plain_model_s(name):
    @on_ranks(3)
    def _(rank):
        twin, ids = copy.deepcopy(model := tiny.model(name)).eval(), torch.randint(3, 260, (3, 6))
        mask = (torch.arange(6) >= torch.tensor([[0], [2], [4]])).long()
        trainer, taken = (
            trainer_of(model, ids, plan_of([9], [[1], [1, 1]], 2)),
            tiny.count_sent_bytes(),
        )
        for options in ({}, {"do_sample": True, "top_k": 20}, {"num_beams": 2}):
            options |= {"attention_mask": mask, "max_new_tokens": 5}
            torch.manual_seed(0)
            expected = twin.generate(ids * mask, **options)
            torch.manual_seed(rank)
            assert torch.equal(trainer.generate(ids * mask, **options), expected)
        taken(), trainer.generate(ids, 1, attention_mask=mask)
        assert not rank or taken() < 2 * 3 * 260 * 4 + 2000  # one position, to two ranks
        assert model.training and trainer.steps == 0


@pytest.mark.slow
def test_ranks_with_local_data_each_get_their_own_text():
    @on_ranks(3)
    def _(rank):
        twin = copy.deepcopy(model := tiny.model("llama")).eval()
        ids = torch.randint(3, 260, (3, 2, 6))[rank]
        follows = {"sample": None} if rank == 2 else {}
        trainer = trainer_of(model, ids, plan_of([9], [[1, 1], [1]], 1), data="local", **follows)
        if follows:
            return trainer.follow()
        count = 2 + 3 * rank
        assert torch.equal(trainer.generate(ids, count), twin.generate(ids, max_new_tokens=count))


def test_what_generate_cannot_do_is_named():
    ids = torch.randint(50, (2, 4))
    with trainer_of(tiny.model("llama"), ids, None) as trainer:
        with pytest.raises(InputError, match="cannot take max_time"):
            trainer.generate(ids, max_time=1)
        with pytest.raises(InputError, match=r"\*\*batch"):
            trainer.generate({"input_ids": ids})
    with (
        trainer_for(models.build(models.tied), None) as trainer,
        pytest.raises(InputError, match="Use predict"),
    ):
        trainer.generate(ids)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind", "cut"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM, "transformer.h.3"),
        long("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, "decoder.block.2"),
    ],
)
def test_a_hub_model_on_meta_writes_the_plain_model_s_tokens(name, kind, cut):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["translate English to German: The house is small and old.", "Once upon a"]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    expected = kind.from_pretrained(name).generate(**batch, max_new_tokens=12)

    @on_ranks(2)
    def tokens(rank):
        model = tiny.on_meta(kind, hf.AutoConfig.from_pretrained(name))
        trainer = trainer_of(model, batch["input_ids"], plan_of([cut], [[1], [1]], 2), weights=name)
        return trainer.generate(**batch, max_new_tokens=12).tolist()

    assert tokens == [expected.tolist()] * 2
