"""Pretrained models with a batch each, and as rows of modules for torch's pipelining to cut."""

import peft
import torch
import transformers
from systems import Workload
from torch import nn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {"smol": 12, "lora": 12, "lora-x4": 48, "t5": 12, "vit": 8}

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


class Unit(nn.Module):
    """A function from tensors to tensors, with the modules that it uses."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *values):
        return self.function(*values)


def logits_loss(outputs, targets):
    logits = getattr(outputs, "logits", outputs)
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def tokens(rows, length, target_length=None):
    """Inputs as a tokenizer gives them, and targets. `target_length` is for a decoder."""
    draw = torch.Generator().manual_seed(0)
    ids = torch.randint(2, 30_000, (rows, length), generator=draw)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    targets = torch.randint(2, 30_000, (rows, target_length or length), generator=draw)
    if target_length:
        inputs["decoder_input_ids"] = targets.roll(1, 1)
    return inputs, targets


def workload(name):
    torch.manual_seed(0)
    if name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        )
        batch = {"pixel_values": torch.randn(ROWS[name], 3, 224, 224)}, torch.arange(ROWS[name])
        units = _vit_units(model)
    elif name == "t5":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
        batch, units = tokens(ROWS[name], 96, 24), _t5_units(model)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        batch, units = tokens(ROWS[name], 48), _llama_units(model)
        if name != "smol":
            config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
    return Workload(model.train(), dict(enumerate(units)), batch, logits_loss)


def _llama_units(model):
    body = model.model

    def block(layer):
        def run(x):
            positions = body.rotary_emb(x, torch.arange(x.shape[1])[None])
            return layer(x, position_embeddings=positions)

        return Unit(run, layer)

    # The first stage must have a parameter that trains, so it has a block too.
    embed, (first, *others) = body.embed_tokens, map(block, body.layers)
    head = nn.Sequential(body.norm, model.lm_head)
    return [Unit(lambda ids, _mask: first(embed(ids)), embed, first), *others, Unit(head, head)]


def _vit_units(model):
    body = model.vit
    head = Unit(
        lambda x: model.classifier(body.layernorm(x)[:, 0]), body.layernorm, model.classifier
    )
    return [Unit(module, module) for module in (body.embeddings, *body.layers)] + [head]


def _t5_units(model):
    """The decoder's tokens are looked up at the start, so that the shared table has one stage.

    torch's split backward pass fails on a position bias that several blocks share. So the bias is
    not trained here, and each block makes its own, which spares the link too.
    """
    encoder, decoder = model.encoder, model.decoder

    def block(layer, decodes):
        attention = (decoder if decodes else encoder).block[0].layer[0].SelfAttention

        def run(x, other):
            with torch.no_grad():
                bias = attention.compute_bias(x.shape[1], x.shape[1])
            given = {"position_bias": bias, "encoder_hidden_states": other if decodes else None}
            return layer(x, **given, is_causal=decodes)[0], other + 0

        return Unit(run, layer)

    def embed(ids, _mask, decoder_ids):
        return encoder.dropout(model.shared(ids)), decoder.dropout(model.shared(decoder_ids))

    def turn(x, y):
        return first_decoding(y, encoder.dropout(encoder.final_layer_norm(x)))

    first_decoding, *decoding = (block(layer, True) for layer in decoder.block)
    head = nn.Sequential(decoder.final_layer_norm, decoder.dropout, model.lm_head)
    return [
        Unit(embed, model.shared),
        *(block(layer, False) for layer in encoder.block),
        Unit(turn, encoder.final_layer_norm, first_decoding),
        *decoding[:-1],
        Unit(lambda *values: decoding[-1](*values)[0], decoding[-1]),
        Unit(head, head),
    ]
