"""The `vision` recipe: classifying images with a torchvision model."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from loftnn.api.trainer import Trainer
from loftnn.errors import InputError
from loftnn.recipes.images import read_images

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_TORCHVISION_NAMES = {"swin": "swin_t"}


def vision_model(name: str, classes: int) -> nn.Module:
    model: nn.Module = torchvision.models.get_model(
        _TORCHVISION_NAMES.get(name, name), num_classes=classes
    )
    return model


class VisionRecipe:
    """Trains a torchvision classifier on a folder of images, by default Fashion-MNIST."""

    def __init__(
        self, name: str, data: Path | None, batch_size: int, seed: int, side: int | None
    ) -> None:
        if data is None and not DEBIAN_FASHION_MNIST.is_dir():
            raise InputError(
                "Give --data a folder of images or of idx files, or install the default, "
                "Fashion-MNIST: apt install dataset-fashion-mnist."
            )
        if batch_size < 2 and name != "swin":
            raise InputError(f"{name} has BatchNorm, which needs --batch-size 2 or more.")
        folder = data or DEBIAN_FASHION_MNIST
        self._training, self._validation, classes = read_images(folder, side)
        self._batch_size, self._seed = min(batch_size, len(self._training)), seed
        self.model, self.outputs = vision_model(name, len(classes)), len(classes)
        self.loss_fn: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy
        self.learning_rate = 2e-4 if name == "swin" else 1e-3
        height, width = self._training.batch(torch.arange(1))[0].shape[2:]
        self.summary = (
            f"{len(self._training):,} images of {height} x {width} in {len(classes)} classes "
            f"from {folder}"
        )
        self.metadata = {"classes": json.dumps(classes), "image_size": json.dumps([height, width])}

    def batches(self, first: int = 0, site: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        generator, steps = torch.Generator().manual_seed(self._seed + site), itertools.count()
        while True:
            order = torch.randperm(len(self._training), generator=generator)
            for places in order.split(self._batch_size):
                if len(places) == self._batch_size and next(steps) >= first:
                    yield self._training.batch(places)

    def validate(self, trainer: Trainer) -> list[str]:
        count, loss, right = len(self._validation), 0.0, 0
        for places in torch.arange(count).split(self._batch_size):
            images, labels = self._validation.batch(places)
            logits = trainer.predict(images).cpu()
            loss += functional.cross_entropy(logits, labels, reduction="sum").item()
            right += int((logits.argmax(1) == labels).sum())
        return [
            f"Validation loss {loss / count:.3f}, accuracy {right / count:.1%} on {count:,} images"
        ]
