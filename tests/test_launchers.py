"""A rank's place, from its launcher's variables."""

import os

import pytest

import loftnn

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


def test_the_mpirun_of_mpich_or_intel_makes_one_job(monkeypatch):
    hydra = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
    in_slurm = {**SLURM, "SLURM_STEP_ID": "0"}
    for variables, place in [
        (hydra, (1, 1, 2)),
        ({**in_slurm, **hydra}, (1, 1, 2)),
        ({**in_slurm, "PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 0, 3)),
    ]:
        monkeypatch.setattr(os, "environ", dict(variables))
        assert loftnn.ProcessConfiguration.from_env() == loftnn.ProcessConfiguration(*place)
    monkeypatch.setattr(os, "environ", {**hydra, "MPI_LOCALNRANKS": "1"})
    with pytest.raises(loftnn.LoftError, match="mpirun -genv MASTER_ADDR"):
        loftnn.ProcessConfiguration.from_env()
