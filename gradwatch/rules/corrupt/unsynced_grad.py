"""This module holds the rule `unsynced-grad`: a rank steps on a gradient that was not averaged over the ranks.

The observer marks a gradient that `DistributedDataParallel` did not average with one of the reasons in `_REASONS`. An
update of such a gradient is never *routine*, so `skip_routine` misses none. Each rank runs this rule for itself.

The engine calls the `@on` methods as the program runs. A *draft* is a finding in the making. A *cohort* is the ledger's
record of leaf tensors that share one history. Its *pending* passes are the `backward()` calls whose gradient no update
has applied yet. `Moved` means that weights were changed outside any `optimizer.step()`.
"""

from __future__ import annotations

from gradwatch.ledger.facts import Applied, Moved
from gradwatch.ledger.records import Cohort, Update
from gradwatch.rules.common.queries import grouped, leaves_in
from gradwatch.rules.engine.rule import PROVISIONAL_AFTER, TENSOR_NAMES, Draft, Rule, TraceLine, on

_MOST_ELEMENTS_TO_WARN = 16
"""A tensor outside the wrapper with more elements than this may be the rank's own shard, and gets only a note."""
_STEPS_BETWEEN_AVERAGES = 24
"""Local SGD averages the weights only now and then, so a running program gets this many steps before it is told."""
_MIN_COUNT_AT_END = 2
"""At the end of the run, this many such steps are enough for a finding."""
_REASONS = {
    "bypassed": (
        "the forward pass did not go through the wrapper, so nothing is reduced",
        "call the `DistributedDataParallel` wrapper itself, not its `.module`, once for each `backward()`",
    ),
    "no_sync": (
        "the last pass before the step runs under `no_sync()`",
        "run the last forward and backward pass before each step outside `no_sync()`",
    ),
    "outside": (
        "these tensors share the optimizer, but are outside the wrapped module, so they are not reduced",
        "make them parameters of the module that `DistributedDataParallel` wraps",
    ),
    "unknown": (
        "the wrapper does not know these tensors, so they are not reduced",
        "wrap the model in `DistributedDataParallel` after its last change, load or unfreezing",
    ),
}
"""For each reason, this has what to say of the `backward()` line, and the advice."""


class UnsyncedGrad(Rule):
    """This rule counts steps on gradients that were not averaged, until the program writes to the weights itself."""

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
    # `gradwatch explain` shows this example program, changed by the diff below it.
    program = """
        import tempfile

        import torch
        import torch.distributed as dist


        def train(rank, store):
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for step in range(5):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
            dist.barrier()
            dist.destroy_process_group()


        if __name__ == "__main__":
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(train, args=(f"file://{folder}/store",), nprocs=2)
    """
    wrong_example_diff = """
        -         model(…
        +         model.module(torch.randn(8, 4)).square().mean().backward()
    """
    limits = """
        It knows `DistributedDataParallel` only. It stays silent if the program reads the gradients or changes the
        weights itself, since it may be averaging them. A tensor outside the wrapper that shares its optimizer is a
        warning if it is tiny, as a temperature is, and otherwise a note.
    """
    evidence = """
        None. How far the replicas have drifted could only be measured with a collective operation, which could hang
        the job.
    """

    @on(Applied, skip_routine=True)
    def applied(self, fact: Applied) -> None:
        """Count the update once for the tensors inside the wrapped module, and once for those outside it."""
        unsynced = (cohort for cohort in fact.cohorts if cohort.grad.unsynced and cohort.grad.pending)
        for cohorts in grouped(unsynced, lambda cohort: cohort.grad.unsynced == "outside").values():
            self._count_update(cohorts, fact.update)

    def _count_update(self, cohorts: list[Cohort], update: Update) -> None:
        """Count an update of these cohorts, under the reason of the first."""
        backward = cohorts[0].grad.pending[-1]
        reason = cohorts[0].grad.unsynced or ""
        text, advice = _REASONS[reason]
        lines = [
            TraceLine("backward", text, backward.site, backward.step),
            TraceLine("update", "this rank steps on its own gradient", update.site, update.step),
        ]
        message = f"the gradient of {TENSOR_NAMES} is applied without being averaged over the ranks"
        # Steps under `no_sync()` are the likeliest to be meant, so they get the longest wait.
        min_count_to_report_live = PROVISIONAL_AFTER if reason == "no_sync" else _STEPS_BETWEEN_AVERAGES
        draft = Draft(
            backward.site,
            message,
            advice,
            update.step,
            lines,
            min_count_to_report_at_end=_MIN_COUNT_AT_END,
            min_count_to_report_live=min_count_to_report_live,
        )
        if reason == "outside":
            is_small = all(leaf.size <= _MOST_ELEMENTS_TO_WARN for leaf in leaves_in(cohorts))
            draft.severity = "warning" if is_small else "note"
        self.count_fault((backward.site.file_line, reason), leaves_in(cohorts), lambda: draft)

    @on(Moved)
    def moved(self, fact: Moved) -> None:
        """Withdraw the findings about weights that the program writes to, since it may be averaging them."""
        for key, draft in list(self.drafts.items()):
            if not draft.leaves.keys().isdisjoint(fact.cohort.leaves):
                del self.drafts[key]
                self.outbox.should_publish = True
