"""The tasks of `loftnn finetune`, on the rank with the data: batches, and a validation figure."""

import abc
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from loftnn.api.trainer import Trainer
from loftnn.errors import InputError
from loftnn.recipes.examples import COLUMNS, IGNORED, Example, Tokenizing, text_in
from loftnn.recipes.finetuning_data import Data, checked_labels, label_in, lacks, split
from loftnn.recipes.hub_models import loading, supports
from loftnn.recipes.images import check_image, list_images, read_image
from loftnn.recipes.tables import Row
from loftnn.recipes.text import read_text
from loftnn.state.weight_files import is_hub_name

Pair = tuple[dict[str, Any], Tensor]

_LENGTH = 512
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16, 32
_NO_CODE: dict[str, Any] = {"trust_remote_code": False}


class Task(abc.ABC):
    """Examples to train on and to validate with. Making one may add labels to the `config`."""

    kind: str  # of model
    training: Sequence[Any]
    validation: Sequence[Any]
    processor: Any  # the tokenizer or the image processor
    summary: str

    def __init__(self, config: Any) -> None:
        self.config = config
        self.remarks: list[str] = []

    @abc.abstractmethod
    def batch(self, examples: Sequence[Any]) -> Pair:
        """The model's keywords, and the targets."""

    def largest(self, rows: int) -> Pair:
        """A batch that needs as much memory as any."""
        return self.batch(self.training[:rows])

    def batches(self, rows: int, seed: int, first: int) -> Iterator[Pair]:
        """Yields batches without end, from step `first` on."""
        generator, steps = torch.Generator().manual_seed(seed), itertools.count()
        while True:
            for places in torch.randperm(len(self.training), generator=generator).split(rows):
                if next(steps) >= first:
                    yield self.batch([self.training[place] for place in places])

    def validate(self, trainer: Trainer, rows: int) -> str:
        count, loss, right = len(self.validation), 0.0, 0
        for inputs, labels in self._validation_batches(rows):
            logits = trainer.predict(inputs).logits.cpu()
            loss += functional.cross_entropy(logits, labels, reduction="sum").item()
            right += int((logits.argmax(1) == labels).sum())
        return f"loss {loss / count:.4f}, accuracy {right / count:.1%}"

    def sample(self, trainer: Trainer) -> list[str]:
        """Lines that show what the model does."""
        return []

    def _validation_batches(self, rows: int) -> Iterator[Pair]:
        return (
            self.batch(self.validation[n : n + rows]) for n in range(0, len(self.validation), rows)
        )

    def _number_classes(self, names: Sequence[str], source: Path) -> dict[str, int]:
        """Puts the classes into the configuration. A model that has the same keeps its order."""
        classes = sorted(
            set(names), key=lambda name: (len(name) if name.isdecimal() else math.inf, name)
        )
        if len(classes) < 2:
            raise InputError(f"{source} has only the class {classes[0]!r}. It needs two or more.")
        if set(classes) != set((self.config.id2label or {}).values()):
            self.config.id2label = dict(enumerate(classes))
        self.config.label2id = {name: number for number, name in self.config.id2label.items()}
        self.config.problem_type = "single_label_classification"
        return dict(self.config.label2id)


class _Tokens(Task):
    """A task whose examples are an `Example` each."""

    def __init__(self, name: str, config: Any, length: int | None) -> None:
        super().__init__(config)
        with loading(name, "tokenizer"):
            self.processor = tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, **_NO_CODE
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{name} has no tokenizer. Save the model's own into that folder.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        places = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self._most = int(min(places, tokenizer.model_max_length))
        if length and length > self._most:
            raise InputError(f"--max-length is {length}, and {name} takes {self._most} at most.")
        self._length = length or min(_LENGTH, self._most)
        self._tokenizing = Tokenizing(tokenizer, self._length, config.is_encoder_decoder)

    def largest(self, rows: int) -> Pair:
        examples = [*self.training, *self.validation]
        longest = Example(*(max(parts, key=len) for parts in zip(*examples, strict=True)))
        return self.batch([longest, *self.training[1:rows]])

    def _inputs(self, examples: Sequence[Example]) -> dict[str, Any]:
        tokens = [example.tokens for example in examples]
        mask = _padded([[1] * len(row) for row in tokens], 0)
        return {"input_ids": _padded(tokens, self.processor.pad_token_id), "attention_mask": mask}

    def _remark(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        if unused := sorted({name for row in rows for name in row.values} - set(columns)):
            self.remarks.append(f"Columns that are not used: {', '.join(unused[:10])}")
        if count := self._tokenizing.truncated:
            self.remarks.append(
                f"Texts that were truncated to {self._length} tokens: {count:,}. See --max-length."
            )


class Text(_Tokens):
    """Predicting the next token of texts, of completions, or of a chat's answers."""

    def __init__(self, name: str, config: Any, data: Data, length: int | None) -> None:
        super().__init__(name, config, length)
        self.kind = "seq2seq" if config.is_encoder_decoder else "causal"
        if data.rows:
            first = data.rows[0][0]
            columns = next((c for c in COLUMNS if first.values.keys() >= set(c)), None)
            if not columns:
                raise lacks(first, "text, or prompt and completion, or messages")
            sets = [[self._tokenizing.of_row(row, columns) for row in rows] for rows in data.rows]
            self._remark(data.rows[0], columns)
        elif config.is_encoder_decoder:
            raise InputError(f"{name} needs a table with the columns prompt and completion.")
        else:
            sets = [self._tokenizing.of_long_text(read_text(path)) for path in data.paths]
        usable = [[e for e in found if set(e.targets) - {IGNORED}] for found in sets]
        if dropped := sum(map(len, sets)) - sum(map(len, usable)):
            self.remarks.append(f"Examples left out, since their answer was cut off: {dropped:,}")
        self.training, self.validation = split(usable, data.paths[0])
        tokens = sum(len(example.tokens) for example in self.training)
        self.summary = f"{len(self.training):,} examples of {tokens:,} tokens"

    def batch(self, examples: Sequence[Example]) -> Pair:
        inputs, targets = self._inputs(examples), _padded([e.targets for e in examples], IGNORED)
        if self.kind == "seq2seq":
            start = [self.config.decoder_start_token_id]
            before = [start + example.targets[:-1] for example in examples]
            inputs["decoder_input_ids"] = _padded(before, self.processor.pad_token_id)
        return {**inputs, "use_cache": False}, targets

    def validate(self, trainer: Trainer, rows: int) -> str:
        loss, count = 0.0, 0
        for inputs, targets in self._validation_batches(rows):
            items = int((targets != IGNORED).sum())
            loss, count = loss + trainer.evaluate(inputs, targets) * items, count + items
        return f"loss {loss / count:.4f} a token"

    def sample(self, trainer: Trainer) -> list[str]:
        tokens, targets = self.validation[0]
        if self.kind == "causal":
            asked = next(n for n, target in enumerate(targets) if target != IGNORED)
            tokens = tokens[: asked + 1 if asked else min(_PROMPT_TOKENS, len(tokens) // 2 + 1)]
        prompt, room = torch.tensor([tokens]), self._most - len(tokens) * (self.kind == "causal")
        written = trainer.generate(
            prompt,
            min(_SAMPLE_TOKENS, room),
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            pad_token_id=self.processor.pad_token_id,
        )[0, len(tokens) if self.kind == "causal" else 0 :]
        lines = []
        for title, part in (("Prompt:", tokens), ("Sample:", written)):
            text = self.processor.decode(part, skip_special_tokens=True).strip()
            lines += [title, *(f"  {line}" for line in text.split("\n"))]
        return lines


class Classify(_Tokens):
    """Giving a text its label."""

    kind = "classify"

    def __init__(self, name: str, config: Any, data: Data, length: int | None) -> None:
        super().__init__(name, config, length)
        if not data.rows:
            raise InputError(f"{data.paths[0]} holds no table. Give one with text and label.")
        if not data.rows[0][0].values.keys() >= {"text", "label"}:
            raise lacks(data.rows[0][0], "text and label")
        config.pad_token_id = self.processor.pad_token_id
        rows = [row for found in data.rows for row in found]
        numbers = self._number_classes(checked_labels(rows), data.paths[0])

        def example(row: Row) -> Example:
            tokens = self._tokenizing.of_input(text_in(row, "text").strip())
            return Example(tokens, [numbers[label_in(row)]])

        sets = [list(map(example, found)) for found in data.rows]
        self.training, self.validation = split(sets, data.paths[0])
        self._remark(rows, ("text", "label"))
        self.summary = f"{len(self.training):,} texts in {len(numbers)} classes"

    def batch(self, examples: Sequence[Example]) -> Pair:
        return self._inputs(examples), torch.tensor([example.targets[0] for example in examples])


class Images(Task):
    """Giving an image the name of its folder."""

    kind = "images"

    def __init__(self, name: str, config: Any, paths: Sequence[Path]) -> None:
        super().__init__(config)
        with loading(name, "image processor"):
            self.processor = transformers.AutoImageProcessor.from_pretrained(name, **_NO_CODE)
        listings = list_images(paths[0])
        if paths[1:]:
            listings = [listings[0], list_images(paths[1])[0]]
        numbers = self._number_classes([c for listing in listings for c in listing], paths[0])
        sets = [
            [(check_image(file), numbers[c]) for c, files in listing.items() for file in files]
            for listing in listings
        ]
        self.training, self.validation = split(sets, paths[0])
        self.summary = f"{len(self.training):,} images in {len(numbers)} classes"

    def batch(self, examples: Sequence[tuple[Path, int]]) -> Pair:
        files, labels = zip(*examples, strict=True)
        pixels = [self.processor(read_image(f), return_tensors="pt")["pixel_values"] for f in files]
        return {"pixel_values": torch.cat(pixels)}, torch.tensor(labels)


def load_task(name: str, paths: Sequence[Path], task: str | None, length: int | None) -> Task:
    """Reads the data for a model. The task follows from the two unless it is given."""
    for path in (path for path in paths if not path.exists()):
        raise InputError(f"There is no {path}. The first rank needs the data: check the path.")
    if not (Path(name).is_dir() or is_hub_name(name)):
        raise InputError(
            f"There is no folder {name}. Give a model's folder, or its name on the hub."
        )
    if Path(name, "adapter_config.json").is_file():
        raise InputError(
            f"{name} holds an adapter. To train it further, give its base model, that folder as "
            "--out, and --resume. Or merge it into the base model with peft first."
        )
    with loading(name, "configuration"):
        config = transformers.AutoConfig.from_pretrained(name, **_NO_CODE)
    generates = supports(config, "seq2seq" if config.is_encoder_decoder else "causal")
    able = {"images": supports(config, "images"), "text": generates}
    able["classify"] = supports(config, "classify")
    if not (tasks := [own for own in able if able[own]]) or task not in (None, *tasks):
        remedy = f"It can do {' and '.join(tasks)}." if tasks else "Train it with loftnn.Trainer."
        raise InputError(f"{name} has no model for {task or 'text, classify or images'}. {remedy}")
    if (task or tasks[0]) == "images":
        if length:
            raise InputError("--max-length is for text. Drop it.")
        return Images(name, config, paths)
    data = Data(paths, task == "classify" or not generates)
    has_labels = bool(data.rows) and data.rows[0][0].values.keys() >= {"text", "label"}
    task = task or ("classify" if able["classify"] and (has_labels or not generates) else "text")
    return (Text if task == "text" else Classify)(name, config, data, length)


def _padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value)
