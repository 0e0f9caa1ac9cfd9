import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from launching import LOFTNN, ROOT, losses, run
from ranks import on_ranks
from safetensors import safe_open
from safetensors.torch import load_file
from test_recipes import paint

from loftnn.cli.main import main
from loftnn.launch.local import run_ranks
from loftnn.recipes.gpt import GPT, SIZES, GPTSize
from loftnn.recipes.vision import vision_model

SHORT = ["train", "gpt", "--steps", "12", "--batch-size", "8"]


def in_ranks(count, arguments, folder):
    """The command's output, from ranks that have torch loaded already."""

    @on_ranks(count)
    def outputs(rank):
        sys.argv = ["loftnn", *map(str, arguments)]
        with (folder / f"{rank}.log").open("w+") as sys.stdout, pytest.raises(SystemExit) as exit:
            sys.stderr = sys.stdout
            main()
        sys.stdout = sys.stderr = sys.__stderr__
        return exit.value.code, (folder / f"{rank}.log").read_text()

    return outputs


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


def load_gpt(file, size):
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    assert metadata["format_version"] == "1"
    model = GPT(size, len(json.loads(metadata["vocabulary"])))
    model.load_state_dict(load_file(file))
    return model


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


@pytest.mark.parametrize("fault", ["ctrl-c", "kill"])
@pytest.mark.system
def test_no_process_is_left_after_ctrl_c_or_a_kill(fault):
    command = [*LOFTNN, "train", "gpt", "--steps", "100000", "--nproc", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as launcher:
        try:
            next(line for line in launcher.stdout if line.startswith("step 1/"))
            ranks = {int(p.environ()["RANK"]): p for p in psutil.Process(launcher.pid).children()}
            if fault == "kill":
                ranks[1].kill()
            else:
                launcher.send_signal(signal.SIGINT)
            _, errors = launcher.communicate(timeout=30)
        finally:
            launcher.kill()
    assert launcher.returncode == (137 if fault == "kill" else 130)
    assert fault != "kill" or "loftnn (rank 0): error: Rank 1 died" in errors
    assert "Traceback" not in errors and not any(rank.is_running() for rank in ranks.values())


def test_the_launcher_ends_a_rank_that_outstays_a_failed_one():
    code = "import os, time; time.sleep(200) if os.environ['RANK'] == '0' else exit(3)"
    before = set(psutil.Process(os.getpid()).children())
    assert run_ranks([sys.executable, "-c", code], 2) == 3
    assert set(psutil.Process(os.getpid()).children()) <= before
