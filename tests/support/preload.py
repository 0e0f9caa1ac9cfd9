"""Imported once by the process that the test ranks are forked from, which saves each seconds.

Nothing here may start a thread or touch a GPU, so it neither trains nor calls backward.
"""

import gc
import importlib
import pkgutil

import models
import torch

import loftnn

for module in pkgutil.walk_packages(loftnn.__path__, "loftnn."):
    if module.name != "loftnn.__main__":
        importlib.import_module(module.name)
for name in ("encodings.idna", "oddities", "outcomes", "pytest", "ranks", "reference", "unbroken"):
    importlib.import_module(name)

# The first export imports much of torch, and a Hugging Face model imports its code when built.
models.build(models.gpt2), models.build(models.llama)
torch.export.export(
    models.tied(4).model, models.tokens(4)[:1], dynamic_shapes=[{0: torch.export.Dim.AUTO}]
)

gc.freeze()  # a rank's collector would write to every object, and so copy every page
gc.enable()
