"""Tiny models of real architectures, saved as the hub has them, and data to fine-tune them on."""

import json
import os
import re
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers as hf

from loftnn.net.link import Link

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "initializer_range": 0.2}
WORDS = {"vocab_size": 260, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "llama": lambda **o: hf.LlamaConfig(**{**SMALL, **WORDS, "tie_word_embeddings": True, **o}),
    "mixtral": lambda: hf.MixtralConfig(
        **SMALL, **WORDS, num_key_value_heads=2, num_local_experts=3
    ),
    "neox": lambda: hf.GPTNeoXConfig(**SMALL, **WORDS),
    "gpt2": lambda: hf.GPT2Config(**WORDS, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3),
    "bert": lambda **o: hf.BertConfig(**SMALL, **WORDS, **NO_DROPOUT, **o),
    "vit": lambda **o: hf.ViTConfig(**SMALL, image_size=16, patch_size=8, **o),
    "t5": lambda: hf.T5Config(
        **WORDS, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    ),
}
CLASSES = {
    "bert": hf.AutoModelForMaskedLM,
    "vit": hf.AutoModelForImageClassification,
    "t5": hf.AutoModelForSeq2SeqLM,
}


def auto(name):
    return CLASSES.get(name, hf.AutoModelForCausalLM)


def model(name, kind=None, **options):
    torch.manual_seed(0)
    return (kind or auto(name)).from_config(CONFIGS[name](**options))


def tokenizer():
    """One token for each byte."""
    pieces = tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<end>", "<turn>", *sorted(pieces.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, []))
    core.pre_tokenizer = pieces(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<turn>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def save(name, folder, **options):
    model(name, **options).save_pretrained(folder)
    small = {"size": {"height": 16, "width": 16}}
    (hf.ViTImageProcessor(**small) if name == "vit" else tokenizer()).save_pretrained(folder)
    return folder


def on_meta(kind, config, adapt=lambda model: model, **options):
    with torch.device("meta"):
        return adapt(kind.from_config(config, **options))


def own_machine(root, rank):
    """Gives this rank a working folder and caches that no other has. Rank 0's folder is `root`."""
    (folder := root / f"rank-{rank}").mkdir(exist_ok=True)
    os.chdir(folder if rank else root)
    os.environ["LOFTNN_CACHE_DIR"] = str(folder / "cache")


def count_sent_bytes():
    """A function that tells what this process has put on its links since it was last asked."""
    sizes, send = [], Link._queue

    def counting(link, stamp, message, *rest):
        sizes.append(len(message))
        return send(link, stamp, message, *rest)

    def taken():
        total = sum(sizes)
        sizes.clear()
        return total

    Link._queue = counting
    return taken


def sentences(topic, count):
    """From the Python language reference."""
    found = re.findall(r"[A-Z][a-z][^.]{25,90}\.", " ".join(topics[topic].split()))
    return list(dict.fromkeys(found))[:count]


def chats(count):
    return [
        {
            "messages": [
                {"role": "user", "content": f"Say: {text}"},
                {"role": "assistant", "content": f"The manual says: {text} Over."},
            ]
        }
        for text in sentences("specialnames", count)
    ]


def write_lines(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file
