"""Strategies, launchers and batch scripts, as far as they need no engine and no Slurm."""

import json
import os
import subprocess
import sys

import pytest
import torch
from engines.contract import check
from hypothesis import given
from hypothesis import strategies as st
from launching import LOFTNN, run
from ranks import on_ranks
from torch.utils.data import DistributedSampler, RandomSampler

import loftnn
from loftnn.errors import InputError, LoftError
from loftnn.strategies import get_strategy
from loftnn.strategies.loading import create_dataloader


@pytest.mark.parametrize(("name", "count"), [("none", 1), ("ddp", 1), ("ddp", 2), ("loft", 2)])
def test_the_built_in_strategies_keep_the_contract(name, count):
    assert (
        on_ranks(count)(lambda _: check(name, [{}]))
        == [f"{name} keeps the contract on {count}\n"] * count
    )


def test_a_missing_engine_a_wrong_name_and_a_needless_launcher_are_told(monkeypatch):
    for module, name, remedy in [
        ("deepspeed", "DeepSpeed", "pip install"),
        ("horovod.torch", "horovod", "install-horovod.sh"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(LoftError, match=remedy):
            get_strategy(name).init()
    with pytest.raises(InputError, match="Choose among none, ddp, deepspeed, horovod, loft"):
        get_strategy("dpp")

    @on_ranks(2)
    def _(rank):
        with pytest.raises(InputError, match="each would train alone"):
            get_strategy("none").init()


@given(st.integers(1, 5), st.integers(0, 40), st.integers(1, 9))
def test_each_once_gives_every_worker_as_many_batches_and_no_sample_twice(size, more, batch_size):
    data = range(size + more)
    parts = [
        list(create_dataloader(data, batch_size, None, True, 0, (rank, size), {}))
        for rank in range(size)
    ]
    assert len(set(map(len, parts))) == 1
    assert sorted(torch.cat([batch for part in parts for batch in part]).tolist()) == list(data)
    assert all(0 < len(batch) <= max(2, batch_size) for part in parts for batch in part)


def test_a_sampler_of_the_users_is_followed_or_refused():
    def loader(sampler, shuffle=None, **options):
        return create_dataloader(
            range(20), 10, shuffle, False, 0, (1, 2), {"sampler": sampler, **options}
        )

    own, twin = (DistributedSampler(range(20), 2, 1, seed=7) for _ in range(2))
    batches = loader(own, num_workers=1)
    for epoch in range(2):
        twin.set_epoch(epoch)
        assert next(iter(batches)).tolist() == list(twin)
    for sampler in (RandomSampler(range(20)), DistributedSampler(range(20), 2, 0)):
        with pytest.raises(InputError, match="DistributedSampler for rank 1 of 2"):
            loader(sampler)
    with pytest.raises(InputError, match="decides the order"):
        loader(own, shuffle=True)


SLURM = {"SLURM_PROCID": "2", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "3", "MASTER_ADDR": "a"}
MPI = {
    f"OMPI_COMM_WORLD_{k}": v
    for k, v in {"RANK": "1", "LOCAL_RANK": "1", "SIZE": "4", "LOCAL_SIZE": "3"}.items()
}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SLURM, (0, 0, 1)),
        ({**SLURM, "SLURM_STEP_ID": "4294967290"}, (0, 0, 1)),
        ({**SLURM, "SLURM_STEP_ID": "0"}, (2, 0, 3)),
        ({**SLURM, "SLURM_STEP_ID": "0", **MPI}, (1, 1, 4)),
        (
            {
                **SLURM,
                "SLURM_STEP_ID": "0",
                "RANK": "5",
                "LOCAL_RANK": "1",
                "WORLD_SIZE": "6",
                "MASTER_PORT": "1",
            },
            (5, 1, 6),
        ),
    ],
    ids=["batch script", "interactive shell", "srun", "mpirun in Slurm", "torchrun in Slurm"],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, place):
    monkeypatch.setattr(os, "environ", dict(variables))
    assert loftnn.ProcessConfiguration.from_env() == loftnn.ProcessConfiguration(*place)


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
