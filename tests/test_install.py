"""Real installs."""

import shutil
import sys
import sysconfig

import pytest
import tiny
from launching import ROOT, losses, run
from tiers import long


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", long("git")])
def test_an_install_outside_the_checkout_trains(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    run(python, "-m", "pip", "install", "--no-deps", requirement)
    # The dependencies are borrowed, to spare a download of torch.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import loftnn; print(loftnn)", cwd=tmp_path).stdout
    command = shutil.which("loftnn", path=python.parent)
    series = losses(run(command, "train", "gpt", "--nproc", 3, "--steps", 10, cwd=tmp_path).stdout)
    assert series[-1] < series[0]
    if source == "wheel":
        tiny.save("llama", tmp_path / "model")
        tiny.write_lines(tmp_path / "chats.jsonl", tiny.chats(10))
        run(command, "finetune", "model", "--data", "chats.jsonl", "--lora", 2, cwd=tmp_path)
        assert (tmp_path / "finetuned" / "adapter_model.safetensors").is_file()
