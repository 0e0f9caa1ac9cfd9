"""`ParallelContext` under each launcher."""

import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
from launching import run
from ranks import on_ranks
from torch import nn

import loftnn
from loftnn.configuration import LAUNCH_VARIABLES
from loftnn.errors import InputError


def test_a_context_lays_out_the_groups_and_data_parallel_averages_over_its_own():
    @on_ranks(4)
    def _(rank):
        with pytest.raises(InputError, match=r"\[3, 1, 1\] multiply to 3, and the job has 4"):
            loftnn.ParallelContext.from_torch(data_parallel_size=3)
        context = loftnn.ParallelContext.from_torch(pipeline_parallel_size=2)
        data, pipeline = context.data, context.pipeline
        assert (data.ranks, data.size, data.place) == ((rank % 2, rank % 2 + 2), 2, rank // 2)
        assert (pipeline.previous, pipeline.next) == (
            (rank - 1, None) if rank % 2 else (None, rank + 1)
        )
        assert context.tensor.ranks == (rank,) and context.mesh.shape == (2, 2, 1)
        dist.all_reduce(total := torch.tensor(rank), group=pipeline.group)
        assert total == sum(pipeline.ranks)
        for algorithm in ("auto", "backend"):
            net = loftnn.DataParallel(nn.Linear(1 + rank % 2, 1), context, all_reduce=algorithm)
            net(torch.full((1, 1 + rank % 2), float(rank))).sum().backward()
            assert net.module.weight.grad[0, 0] == sum(data.ranks) / 2
        with pytest.raises(InputError, match=f"Ranks {rank % 2} and {rank % 2 + 2} differ"):
            loftnn.DataParallel(nn.Linear(1 + rank, 1), context)


def test_a_context_takes_its_place_from_slurm_and_refuses_a_batch_script():
    @on_ranks(2)
    def _(rank):
        for name in LAUNCH_VARIABLES[:3]:
            del os.environ[name]
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS="2")
        with pytest.raises(InputError, match="SLURM_STEP_ID.*srun"):
            loftnn.ParallelContext.from_slurm()
        os.environ["SLURM_STEP_ID"] = "0"
        assert loftnn.ParallelContext.from_slurm(tensor_parallel_size=2).tensor.place == rank


@pytest.mark.system
def test_a_context_takes_its_place_from_mpirun():
    code = "import loftnn; c = loftnn.ParallelContext.from_openmpi(); print(f'<{c.data.place}>')"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    output = run(*alone, *mpirun, sys.executable, "-c", code).stdout
    assert sorted(re.findall(r"<(\d)>", output)) == ["0", "1"]
