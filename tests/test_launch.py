"""What training, a job and the log each make of a launcher's variables."""

import pytest

from chvit.devices import is_first_process
from chvit.inference.processes import Team
from chvit.training.config import RunConfig
from chvit.training.hardware import topology

TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "RANK": 5, "LOCAL_RANK": 1}
SALLOC = {"SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_JOB_NAME": "interactive"}
SRUN = SALLOC | {"SLURM_JOB_NAME": "job", "SLURM_STEP_ID": 0, "SLURM_PROCID": 2, "SLURM_LOCALID": 0}


@pytest.mark.parametrize(
    ("variables", "per_node_and_nodes", "team", "is_first"),
    [
        ({}, (1, 1), Team(), True),
        ({"LOCAL_RANK": 1, "NODE_RANK": 0}, (1, 1), Team(), False),  # a child of Lightning
        (TORCHRUN, (4, 2), Team(5, 8, 1, True), False),
        (SRUN | TORCHRUN | {"RANK": 0, "LOCAL_RANK": 0}, (4, 2), Team(0, 8, 0, True), True),
        (SRUN, (2, 2), Team(2, 4, 0, True), False),
        (SALLOC, (1, 1), Team(), True),
    ],
)
def test_a_process_finds_its_place(monkeypatch, variables, per_node_and_nodes, team, is_first):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    assert (topology(RunConfig()), Team.find(None), is_first_process()) == (per_node_and_nodes, team, is_first)
