"""`unsynced-grad`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Applied
from gradwatch.model import events as ev
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, on

_REASONS = {
    "bypassed": (
        "the forward pass did not go through the wrapper, so nothing is reduced",
        "call the `DistributedDataParallel` wrapper itself, not its `.module`, once for each `backward()`",
    ),
    "no_sync": (
        "the last pass before the step runs under `no_sync()`",
        "run the last forward and backward pass before each step outside `no_sync()`",
    ),
    "unknown": (
        "the wrapper does not know these tensors, so they are not reduced",
        "wrap the model in `DistributedDataParallel` after its last change, load or unfreezing",
    ),
}


class UnsyncedGrad(Rule):
    name = "unsynced-grad"
    group = "Corrupt"
    severity = "error"
    summary = """
        Data-parallel replicas stepped on gradients that were not reduced.
    """
    why = """
        `DistributedDataParallel` averages gradients only for a forward pass that went through the wrapper outside
        `no_sync()`, and only for the parameters that it was built with. Otherwise each rank steps on its own batch,
        and the replicas drift apart.
    """
    wrong = """
        import tempfile

        import torch
        import torch.distributed as dist


        def train(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                model.module(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
            dist.barrier()
            dist.destroy_process_group()


        if __name__ == "__main__":
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(train, args=(f"file://{folder}/store",), nprocs=2)
    """
    right = """
        import tempfile

        import torch
        import torch.distributed as dist


        def train(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(5):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
            dist.barrier()
            dist.destroy_process_group()


        if __name__ == "__main__":
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(train, args=(f"file://{folder}/store",), nprocs=2)
    """
    limits = """
        It knows `DistributedDataParallel` only. It stays silent if the program reads the gradients or changes the
        weights itself, since it may be averaging them.
    """
    evidence = """
        None. How far the replicas have drifted could only be measured with a collective operation, which could hang
        the job.
    """

    @on(Applied)
    def applied(self, fact: Applied) -> None:
        unsynced = [account for account in fact.accounts if account.unsynced and account.pending]
        if unsynced:
            backward, reason = unsynced[0].pending[-1], unsynced[0].unsynced or ""
            text, advice = _REASONS[reason]
            story = [
                TraceLine("backward", text, backward.site, backward.step),
                TraceLine("update", "this rank steps on its own gradient", fact.update.site, fact.update.step),
            ]
            message = f"the gradient of {TENSORS} is applied without being averaged over the ranks"
            patience = PATIENCE if reason == "no_sync" else 24  # local SGD averages the weights now and then
            case = Case(backward.site, message, advice, fact.update.step, story, least=2, patience=patience)
            self.record(backward.site.place, (account.leaf for account in unsynced), lambda: case)

    @on(ev.Moved)
    def moved(self, event: ev.Moved) -> None:
        for key, case in list(self.incidents.items()):
            if event.leaf in case.leaves:
                del self.incidents[key]
                self.has_news = True
