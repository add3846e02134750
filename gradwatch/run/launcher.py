"""What a launcher such as `torchrun` tells each process about its place in the job."""

import os


def given_rank() -> tuple[int, int] | None:
    """This process's rank and the world size, or `None` where no launcher has set them."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and size.isdecimal() and (int(size) > 1 or "TORCHELASTIC_RUN_ID" in os.environ):
        return int(rank), int(size)
    return None
