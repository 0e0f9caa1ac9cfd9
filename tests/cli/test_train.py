import json
import signal
import subprocess

import psutil
import pytest
import torch
from commands import SHORT, in_ranks
from images import paint
from launching import LOFTNN, ROOT, losses, run
from safetensors import safe_open
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from loftnn.recipes.gpt import GPT, SIZES, GPTSize
from loftnn.recipes.vision import vision_model


@pytest.mark.system
def test_every_parallelism_trains_to_the_same_loss(tmp_path):
    found = {}
    for parallelism in ("none", "data", "pipeline", "hybrid"):
        (status, output), other = in_ranks(2, [*SHORT, "--parallelism", parallelism], tmp_path)
        assert status == 0 and other == (0, ""), output
        assert "Predicted:" in output and "Validation loss" in output and "Sample:" in output
        found[parallelism] = losses(output)
    assert found["none"][-1] < found["none"][0] - 0.5
    assert all(series == pytest.approx(found["none"], abs=0.005) for series in found.values())


def test_one_rank_trains_validates_and_saves(tmp_path):
    arguments = ["train", "gpt", "--steps", 2, "--batch-size", 2, "--out", tmp_path]
    ((status, output),) = in_ranks(1, [*arguments, "--parallelism", "none"], tmp_path)
    assert status == 0 and len(losses(output)) == 2 and "Validation loss" in output, output
    load_gpt(tmp_path / "model.safetensors", SIZES["tiny"])
    manifest = tmp_path / "checkpoint" / "checkpoint.json"
    newer = json.dumps({**json.loads(manifest.read_text()), "format_version": 999})
    for text, is_damaged in ((newer, False), ("{", True)):
        for file in manifest.parent.glob("*.json"):
            file.write_text(text)
        ((status, output),) = in_ranks(1, [*arguments, "--resume"], tmp_path)
        assert status == 1 and ("delete it" in output) == is_damaged, output


def load_gpt(file, size):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    assert metadata["format_version"] == "1"
    model = GPT(size, len(json.loads(metadata["vocabulary"])))
    model.load_state_dict(load_file(file))
    return model


@pytest.mark.slow
def test_nproc_starts_ranks_and_the_weights_load_into_the_plain_model(tmp_path):
    done = run(
        *LOFTNN, *SHORT, "--nproc", 2, "--parallelism", "pipeline", "--out", tmp_path / "a b"
    )
    assert done.stderr == "" and "samples/s" in done.stdout and "\x1b" not in done.stdout
    assert load_gpt(tmp_path / "a b" / "model.safetensors", SIZES["tiny"]).norm.bias.any()
    manifest = tmp_path / "a b" / "checkpoint" / "checkpoint.json"
    before = manifest.read_text()
    again = run(*LOFTNN, *SHORT, "--out", tmp_path / "a b", status=1)
    assert "Add --resume" in again.stderr and manifest.read_text() == before


def test_weights_of_format_1_still_load():
    model = load_gpt(ROOT / "tests" / "fixtures" / "weights-1.safetensors", GPTSize(1, 4, 1, 4))
    assert (model.head.weight == 0.5).all()


@pytest.mark.system
def test_vision_trains_on_an_image_folder(tmp_path):
    paint(tmp_path / "images")
    arguments = ["train", "vision", "--data", tmp_path / "images", "--steps", 3, "--out", tmp_path]
    (status, output), _ = in_ranks(2, arguments, tmp_path)
    assert status == 0 and "accuracy" in output, output
    vision_model("resnet18", 2).load_state_dict(load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(("option", "values"), [("--lr", (0.01, 0.02)), ("--seed", (1, 2))])
def test_ranks_with_different_settings_all_say_which(option, values, tmp_path):
    for status, output in in_ranks(2, lambda rank: [*SHORT, option, values[rank]], tmp_path):
        said = f"differ in {option}: {values[0]} on rank 0, {values[1]} on rank 1"
        assert status == 1 and said in " ".join(output.split()) and "Traceback" not in output


def test_a_rank_that_cannot_start_tells_the_others(tmp_path):
    (tmp_path / "file").touch()
    results = in_ranks(2, [*SHORT, "--out", tmp_path / "file"], tmp_path)
    assert all(status == 1 and "Cannot write to" in output for status, output in results)
    assert "Traceback" not in results[1][1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt", "--model", "resnet18"], "tiny, small, medium, large"),
        (["gpt", "--image-size", "32"], "for the vision recipe"),
        (["gpt", "--lr", "nan"], "above 0"),
        (["gpt", "--microbatches", "99"], "at most the batch size"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, message):
    assert message in run(*LOFTNN, "train", *arguments, "--nproc", 2, status=1).stderr


@pytest.mark.system
@pytest.mark.faults
@pytest.mark.long
def test_sigterm_saves_and_resume_ends_where_an_unbroken_run_does(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # At the default rate, rounding alone parts two runs by 0.01, also in plain PyTorch.
    options = ["--steps=40", "--batch-size=8", "--lr=2e-4"]
    train = [*LOFTNN, "train", "gpt", *options, "--resume", "--out"]
    run(*train, tmp_path / "whole")
    command = [*train, tmp_path / "parts", "--nproc=2", "--parallelism=pipeline"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 4/"))
        process.send_signal(signal.SIGTERM)
        assert "Go on with --resume" in process.stdout.read() and process.wait() == 143
    assert "trained with --seed 0" in run(*train, tmp_path / "parts", "--seed=1", status=1).stderr
    assert losses(run(*train, tmp_path / "parts").stdout)
    ends = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts")]
    for name in (name for name in ends[0] if name.endswith("weight")):
        torch.testing.assert_close(ends[0][name], ends[1][name], rtol=0, atol=2e-5)


@pytest.mark.system
@pytest.mark.faults
def test_local_ranks_go_on_without_a_killed_one():
    command = [
        *LOFTNN,
        "train",
        "gpt",
        "--steps=40",
        "--nproc=2",
        "--recover",
        "--parallelism=pipeline",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 4/"))
        children = psutil.Process(process.pid).children()
        next(child for child in children if child.environ()["RANK"] == "0").kill()
        assert "Validation loss" in process.stdout.read() and process.wait() == 0


@pytest.mark.slow
def test_train_writes_a_trace_its_picture_and_curves_for_tensorboard(tmp_path):
    options = ["--trace", tmp_path, "--tensorboard", tmp_path / "log", "--compression", "int8"]
    (status, output), _ = in_ranks(2, [*SHORT, "--parallelism", "pipeline", *options], tmp_path)
    assert status == 0 and "as the mean of 5. Predicted" in output and "int8" in output, output
    assert (tmp_path / "trace.png").exists() and (tmp_path / "trace.json").exists()
    curve = EventAccumulator(str(tmp_path / "log")).Reload().Scalars("loss")
    assert [point.step for point in curve] == list(range(1, 13))
    assert f"loss {curve[-1].value:.3f}" in output
