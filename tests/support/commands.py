"""The `loftnn` command, without the seconds that a new interpreter takes to import torch."""

import sys

import pytest
from ranks import on_ranks

from loftnn.cli.main import main

SHORT = ["train", "gpt", "--steps", "12", "--batch-size", "8"]


def in_ranks(count, arguments, folder):
    """The command's output, from ranks that have torch loaded already.

    `arguments` may be a function of the rank.
    """

    @on_ranks(count)
    def outputs(rank):
        sys.argv = ["loftnn", *map(str, arguments(rank) if callable(arguments) else arguments)]
        with (folder / f"{rank}.log").open("w+") as sys.stdout, pytest.raises(SystemExit) as exit:
            sys.stderr = sys.stdout
            main()
        sys.stdout = sys.stderr = sys.__stderr__
        return exit.value.code, (folder / f"{rank}.log").read_text()

    return outputs
