"""Batch scripts, as far as they need no Slurm."""

import json
import subprocess
import sys

import pytest
from launching import LOFTNN, run


def test_a_batch_script_has_its_options_and_passes_arguments_unchanged(tmp_path):
    words = ["a b", "it's", "$HOME", "x\n#SBATCH --nodes=9", ":"]
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    options = [
        "--nodes=2",
        "--gpus-per-node=4",
        "--account=a-1",
        "--module=A/1",
        "--host-suffix=-ib",
    ]
    run(*LOFTNN, "slurm", "--strategy=DDP,hybrid", *options, "--", *echo, *words, cwd=tmp_path)
    lines = (tmp_path / "loftnn-ddp.sh").read_text().splitlines()
    assert {"#SBATCH --ntasks-per-node=4", "#SBATCH --gres=gpu:4", "module load A/1"} < set(lines)
    assert [line for line in lines if line.startswith("#SBATCH --nodes")] == ["#SBATCH --nodes=2"]
    stand_ins = (
        'module() { :; }; scontrol() { echo n1; }; srun() { echo "$MASTER_ADDR"; "${@:3}"; }'
    )
    for name, more in (("ddp", ["--strategy", "ddp"]), ("hybrid", [])):
        command = ["bash", "-c", f"{stand_ins}; source loftnn-{name}.sh"]
        address, echoed = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        assert (address, json.loads(echoed)) == ("n1-ib", [*words, *more])


@pytest.mark.parametrize(
    "option",
    [
        "--account=a\n#SBATCH --nodes=9",
        "--partition=a --exclusive",
        '--log-dir=a" -w "b',
        "--time=soon",
    ],
)
def test_a_value_cannot_add_a_directive(tmp_path, option):
    done = run(*LOFTNN, "slurm", "--strategy=ddp", option, "--", "true", status=1, cwd=tmp_path)
    assert option.partition("=")[0] in done.stderr and not list(tmp_path.iterdir())


def test_a_script_for_the_train_command_is_hybrid_and_lets_survivors_go_on(tmp_path):
    train = ["--", "venv/bin/loftnn", "train", "gpt", "--recover"]
    refused = run(*LOFTNN, "slurm", "--strategy=ddp", *train, status=1, cwd=tmp_path)
    assert "Use --strategy hybrid" in refused.stderr
    run(*LOFTNN, "slurm", "--strategy=hybrid", *train, cwd=tmp_path)
    script = (tmp_path / "loftnn-hybrid.sh").read_text()
    assert "#SBATCH --no-kill" in script and "srun --no-kill --kill-on-bad-exit=0" in script
