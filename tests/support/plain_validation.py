"""Prints the validation loss of what `loftnn finetune` wrote, without LoftNN: MODEL OUT DATA."""

import csv
import json
import sys
from pathlib import Path

import peft
import torch
import transformers as hf
from PIL import Image

name, out, data = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
kinds = {".jsonl": hf.AutoModelForCausalLM, ".csv": hf.AutoModelForSequenceClassification}
kind = kinds.get(data.suffix, hf.AutoModelForImageClassification)
if (out / "adapter_config.json").exists():
    config = hf.AutoConfig.from_pretrained(out if (out / "config.json").exists() else name)
    options = {"config": config, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    model = peft.PeftModel.from_pretrained(kind.from_pretrained(name, **options), out)
else:
    model = kind.from_pretrained(out)
processor = (hf.AutoTokenizer if data.suffix else hf.AutoImageProcessor).from_pretrained(out)


def of_chat(line):
    messages = json.loads(line)["messages"]
    whole = processor.apply_chat_template(messages, tokenize=False).rstrip()
    asked = processor.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    labels = (ids := processor(whole, return_tensors="pt")["input_ids"]).clone()
    labels[:, : len(asked)] = -100
    return model(input_ids=ids, labels=labels).loss, ids.shape[1] - len(asked)


def of_labelled(value, label):
    labels = torch.tensor([model.config.label2id[label]])
    return model(**processor(value, return_tensors="pt"), labels=labels).loss, 1


with torch.no_grad():
    if data.suffix == ".jsonl":
        losses = [of_chat(line) for line in data.read_text().splitlines()]
    elif data.suffix:
        losses = [of_labelled(*row) for row in list(csv.reader(data.open()))[1:]]
    else:
        files = data.glob("*/[0-9]*")
        losses = [of_labelled(Image.open(file).convert("RGB"), file.parent.name) for file in files]
print(sum(loss.item() * count for loss, count in losses) / sum(count for _, count in losses))
