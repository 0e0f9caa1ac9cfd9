"""The `gpt` recipe: predicting the next character of a text."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from loftnn.api.trainer import Trainer
from loftnn.errors import InputError
from loftnn.recipes.gpt import GPT, SIZES, next_character_loss
from loftnn.recipes.text import language_reference, read_text

_VALIDATION_BATCHES = 20
_SAMPLE_CHARACTERS = 240
_TEMPERATURE = 0.7


class LanguageRecipe:
    """Trains a GPT on the characters of a text. The last tenth is held out for validation."""

    def __init__(self, size_name: str, data: Path | None, batch_size: int, seed: int) -> None:
        size = SIZES[size_name]
        text = language_reference() if data is None else read_text(data)
        self._window, self._batch_size, self._seed = size.context + 1, batch_size, seed
        if len(text) < 2 * self._window:
            raise InputError(
                f"{data} has {len(text)} characters, and the {size_name} model needs "
                f"{2 * self._window} or more. Give a longer text."
            )
        self._vocabulary = "".join(sorted(set(text)))
        numbered = text.translate({ord(c): n for n, c in enumerate(self._vocabulary)})
        numbers = np.frombuffer(numbered.encode("utf-32-le", "surrogatepass"), dtype="<i4")
        characters = torch.from_numpy(numbers.astype(np.int32))
        held_out = max(self._window, len(text) // 10)
        self._training, self._validation = characters[:-held_out], characters[-held_out:]
        self.outputs = len(self._vocabulary)
        self.model: nn.Module = GPT(size, self.outputs)
        self.loss_fn: Callable[[Tensor, Tensor], Tensor] = next_character_loss
        self.learning_rate = 0.3 / size.width
        source = "the Python language reference" if data is None else str(data)
        self.summary = f"{len(text):,} characters of {len(self._vocabulary)} kinds from {source}"
        self.metadata = {"vocabulary": json.dumps(self._vocabulary)}

    def batches(self, first: int = 0, site: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(self._seed + site)
        windows = self._training.unfold(0, self._window, 1)
        for step in itertools.count():
            places = torch.randint(len(windows), (self._batch_size,), generator=generator)
            if step >= first:
                yield windows[places, :-1].long(), windows[places, 1:].long()

    def validate(self, trainer: Trainer) -> list[str]:
        windows = self._validation.unfold(0, self._window, self._window - 1)
        stride = math.ceil(len(windows) / (_VALIDATION_BATCHES * self._batch_size))
        windows = windows[::stride].long()
        batches = windows.split(self._batch_size)
        loss = sum(trainer.evaluate(b[:, :-1], b[:, 1:]) * len(b) for b in batches) / len(windows)
        lines = [f"Validation loss {loss:.3f} ({loss / math.log(2):.2f} bits a character)"]
        if math.isfinite(loss):
            lines += ["Sample:", *(f"  {line}" for line in self._write(trainer).split("\n"))]
        return lines

    def _write(self, trainer: Trainer) -> str:
        generator, context = torch.Generator().manual_seed(self._seed), self._window - 1
        written = self._validation[:context].tolist()
        for _ in range(_SAMPLE_CHARACTERS):
            logits = trainer.predict(torch.tensor([written[-context:]]))[0, -1].cpu()
            chances = (logits / _TEMPERATURE).softmax(0)
            written.append(int(torch.multinomial(chances, 1, generator=generator)))
        return "".join(self._vocabulary[number] for number in written[context:])
