import copy
import re

import pytest
import torch
from launching import ROOT, losses, run, torchrun
from ranks import on_ranks
from reference import assert_covered, assert_same_gradients
from tiers import long

import loftnn

EXAMPLES = ROOT / "examples"
SHORT = sorted(path for path in EXAMPLES.glob("*.py") if not re.match("mnist|digits", path.name))


@pytest.mark.system
@pytest.mark.parametrize(
    "example", [long(x) if x.stem in ("dpo", "gan") else x for x in SHORT], ids=lambda x: x.stem
)
def test_the_examples_learn_and_exit_cleanly(example):
    """Two of them never call cleanup()."""
    done = run(*torchrun(3), example)
    assert losses(done.stdout)[-1] < 0.5 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_mnist_replicas_have_the_gradients_of_the_reference_under_each_algorithm(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from digits import load_digits
    from mnist_replicas import Learner, network

    images, labels = (part[:18].clone() for part in load_digits(None)[0])

    @on_ranks(4)
    def results(rank):
        found = []
        for algorithm in ("auto", "ring", "star", "backend"):
            torch.manual_seed(0)
            model, process = network(dropout=False).double(), loftnn.ProcessConfiguration.from_env()
            reference = Learner(copy.deepcopy(model))
            replica = Learner(loftnn.DataParallel(model, process, all_reduce=algorithm))
            for rows in torch.arange(18).split(10):
                replica.step(images[rows[rank::4]].double(), labels[rows[rank::4]])
                reference.step(images[rows].double(), labels[rows])
                found.append(assert_same_gradients(model.named_parameters(), reference.model))
        return found

    for step in zip(*results, strict=True):
        assert_covered(step)


@pytest.mark.system
@pytest.mark.long
def test_mnist_replicas_print_both_losses():
    output = run(*torchrun(4), EXAMPLES / "mnist_replicas.py", "--no-dropout", "--epochs=1").stdout
    pairs = [
        list(map(float, pair)) for pair in re.findall(r"loss (\S+) on 4 .*, (\S+) alone", output)
    ]
    assert pairs[0][0] == pytest.approx(pairs[0][1], abs=2e-4) and max(pairs[-1]) < 0.6


@pytest.mark.system
@pytest.mark.long
def test_a_driver_and_four_workers_pass_ninety_percent_on_mnist():
    done = run(*torchrun(5), EXAMPLES / "mnist_workers.py")
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) > 90
    assert "Traceback" not in done.stderr
