"""This module reads a process's rank from the variables that a launcher such as `torchrun` or `srun` sets.

The rank goes into the report, and into the names of the files that each rank writes.
"""

import os

_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def given_rank() -> tuple[int, int] | None:
    """Return this process's rank and the world size, or `None` where no launcher has set them.

    A job of one process also gives `None`, unless `torchrun` started it.
    """
    for rank_name, size_name in _RANK_AND_SIZE:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if rank.isdecimal() and size.isdecimal():
            # The script that `sbatch` runs has task 0's variables, though it is no task of any step.
            is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
            is_one_of_several = int(size) > 1 and not (rank_name == "SLURM_PROCID" and is_batch_script)
            return (int(rank), int(size)) if is_one_of_several or "TORCHELASTIC_RUN_ID" in os.environ else None
    return None


def is_first_rank() -> bool:
    """Tell whether this process is rank 0, or is no rank at all."""
    rank, _ = given_rank() or (0, 1)
    return rank == 0
