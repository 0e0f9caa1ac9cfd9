"""`loftnn finetune`, on ranks of which only the first has the model's files and the data."""

import csv
import os
import re
import signal
import sys
from pathlib import Path

import huggingface_hub
import pytest
import tiny
from images import paint
from launching import run
from PIL import Image
from ranks import on_ranks
from tiers import long

import loftnn
from loftnn import process_memory
from loftnn.cli.main import main
from loftnn.recipes.idx import find_idx, read_split
from loftnn.recipes.vision import DEBIAN_FASHION_MNIST

LIMIT_MIB = 1650
PLAIN = Path(__file__).parents[1] / "support" / "plain_validation.py"


def finetune(root, count, *arguments, before=lambda rank: None, **options):
    """Each rank's status, its output and its peak memory."""

    @on_ranks(count, **options)
    def results(rank):
        tiny.own_machine(root, rank)
        if rank:  # it has neither the hub nor its cache
            vars(huggingface_hub.constants).update(
                HF_HUB_OFFLINE=True, HF_HUB_CACHE=str(Path.cwd())
            )
        sys.argv, log = ["loftnn", "finetune", *map(str, arguments)], root / f"{rank}.log"
        before(rank)
        with log.open("w+") as sys.stdout, pytest.raises(SystemExit) as exit:
            sys.stderr = sys.stdout
            main()
        sys.stdout = sys.stderr = sys.__stderr__
        return (
            exit.value.code,
            log.read_text(),
            process_memory.peak_bytes(loftnn.accelerator.resolve_device("cpu")),
        )

    return results


def figures(results):
    """The validation loss before and after."""
    assert [result[0] for result in results] == [0] * len(results), results
    return [
        float(loss) for loss in re.findall(r"^Validation .*: loss ([\d.]+)", results[0][1], re.M)
    ]


def assert_plain_transformers_agrees(root, model, data, loss):
    done = run(sys.executable, PLAIN, model, "finetuned", data, cwd=root)
    assert float(done.stdout) == pytest.approx(loss, abs=2e-4)


def write_chats(root, count):
    chats = tiny.chats(count + 4)
    (
        tiny.write_lines(root / "chats.jsonl", chats[4:]),
        tiny.write_lines(root / "held.jsonl", chats[:4]),
    )
    return "--data", "chats.jsonl", "--validation", "held.jsonl"


def write_table(root, count):
    topics = ("specialnames", "string-methods")
    pairs = zip(*(tiny.sentences(topic, count + 8) for topic in topics), strict=True)
    rows = [row for pair in pairs for row in zip(pair, topics, strict=True)]
    for name, part in (("table.csv", rows[16:]), ("held.csv", rows[:16])):
        with (root / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    return "--data", "table.csv", "--validation", "held.csv"


def write_paintings(root, count):
    paint(root / "images", count), paint(root / "held", 3)
    return "--data", "images", "--validation", "held"


def write_clothes(root, count):
    pixels, labels = read_split(find_idx(DEBIAN_FASHION_MNIST), "train")
    for number, name in ((1, "trouser"), (7, "sneaker"), (8, "bag")):
        for place, image in enumerate(pixels[labels == number][: count + 2]):
            (folder := root / ("held" if place < 2 else "images") / name).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image[0].numpy()).save(folder / f"{place}.png")
    return "--data", "images", "--validation", "held"


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("llama", write_chats, ["--share-data", "--parallelism", "pipeline"]),
        ("bert", write_table, ["--lora", 4, "--parallelism", "pipeline"]),
        ("vit", write_paintings, ["--lora", 4, "--parallelism", "data", "--share-data"]),
    ],
)
def test_a_tiny_model_learns_and_plain_transformers_gets_the_same_figure(
    name, write, options, tmp_path
):
    tiny.save(name, tmp_path / "model")
    data = write(tmp_path, 24)
    results = finetune(tmp_path, 2, "model", *data, "--steps", 30, "--lr", 0.01, *options)
    before, after = figures(results)
    assert after < before and " left\n" in results[0][1]
    # A pipeline's last stage may be a new or a tied head alone, which needs no stored weight.
    assert "Receiving" in results[1][1] or "pipeline" in options
    assert ("Sample:" in results[0][1]) == (name == "llama")
    assert_plain_transformers_agrees(tmp_path, "model", data[-1], after)


@pytest.mark.system
@pytest.mark.faults
def test_a_run_that_is_stopped_and_loses_a_rank_ends_as_an_unbroken_one(tmp_path):
    tiny.save("llama", tmp_path / "model")
    arguments = ["model", *write_chats(tmp_path, 24), "--steps", 40, "--lora", 2, "--bits", 8]
    expected = figures(finetune(tmp_path, 1, *arguments, "--out", "unbroken"))[-1]
    plan = loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage(30, [1]), loftnn.Stage(50, [2])], 2)
    plan.save(tmp_path / "plan.json")

    def signal_at(step, number):
        def before(rank):
            update, marker = loftnn.engine.commands.update, tmp_path / f"signalled-{step}"

            def updating(engine, *rest):
                update(engine, *rest)
                if (rank, engine.progress.steps) == (1, step) and not marker.exists():
                    marker.touch(), os.kill(os.getpid(), number)

            loftnn.engine.commands.update = updating

        return before

    arguments += ["--plan", tmp_path / "plan.json", "--resume", "--recover"]
    stopped = finetune(tmp_path, 3, *arguments, before=signal_at(5, signal.SIGTERM))
    assert stopped[0][0] == 128 + signal.SIGTERM and "Saved step 6" in stopped[0][1]
    results = finetune(tmp_path, 3, *arguments, before=signal_at(9, signal.SIGKILL), restarting=[1])
    assert "Going on from step 6" in results[0][1] and "Receiving" not in results[1][1]
    assert figures(results)[-1] == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_bad_data_on_the_first_rank_ends_every_rank_with_its_cause(tmp_path):
    tiny.save("bert", tmp_path / "model")
    (tmp_path / "a.csv").write_text("text,label\none,a\ntwo\n")
    for status, output, _ in finetune(tmp_path, 2, "model", "--data", "a.csv"):
        assert status == 1 and "a.csv, line 3" in output and "Traceback" not in output


@pytest.mark.hub
def test_a_model_too_large_for_one_rank_loads_trains_and_saves_within_the_limit(tmp_path):
    arguments = ["distilbert/distilbert-base-uncased", *write_table(tmp_path, 8), "--steps", 2]
    arguments += ["--memory-limit", f"{LIMIT_MIB} MiB", "--share-data"]
    ((status, output, _),) = finetune(tmp_path, 1, *arguments)
    assert status == 1 and "fit" in output
    results = finetune(tmp_path, 3, *arguments)
    assert len(figures(results)) == 2 and max(peak for *_, peak in results) < LIMIT_MIB << 20


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            write_chats,
            ["--lora", 8, "--steps", 4, "--batch-size", 3],
        ),
        long("distilbert/distilbert-base-uncased", write_table, ["--steps", 12]),
        long("google/vit-base-patch16-224", write_clothes, ["--steps", 4, "--batch-size", 3]),
    ],
    ids=["SmolLM2", "distilbert", "vit"],
)
def test_a_hub_model_improves_on_three_ranks(name, write, options, tmp_path):
    data = write(tmp_path, 32)
    results = finetune(tmp_path, 3, name, *data, *options)
    before, after = figures(results)
    assert after < before
    assert_plain_transformers_agrees(tmp_path, name, data[-1], after)
