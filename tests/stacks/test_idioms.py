"""Correct loops that look like faults, each with a twin that is one slip away and is caught."""

import textwrap
from dataclasses import dataclass

import pytest
from programs import SGD

STEPS = 60


@dataclass
class Idiom:
    loop: str
    """Runs after `SGD`, with `STEPS` defined."""
    slip: tuple[str, str]
    """The text that the faulty twin replaces, and what it has instead."""
    rule: str
    backwards: int = 1
    """For each turn of the loop, as is `updates`."""
    updates: int = 1


def checkpointing(is_reentrant, slip):
    loop = f"""
        from torch.utils.checkpoint import checkpoint
        for _ in range(STEPS):
            optimizer.zero_grad()
            hidden = checkpoint(model[:2], x.clone().requires_grad_(), use_reentrant={is_reentrant})
            (model[2](hidden) - y).square().mean().backward()
            optimizer.step()
    """
    return Idiom(loop, slip, "missing-grad")


IDIOMS = {
    "accumulation": Idiom(
        """
        for _ in range(STEPS):
            for inputs, targets in zip(x.split(4), y.split(4)):
                (nn.functional.mse_loss(model(inputs), targets) / 4).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        ("(nn.functional", "optimizer.zero_grad(); (nn.functional"),
        "discarded-grad",
        backwards=4,
    ),
    "GAN": Idiom(
        """
        generator = nn.Linear(2, 4)
        generator_optimizer = torch.optim.SGD(generator.parameters(), lr=0.01)
        softplus = nn.functional.softplus
        for _ in range(STEPS):
            fake = generator(torch.randn(16, 2))
            optimizer.zero_grad()
            (softplus(-model(x)) + softplus(model(fake.detach()))).mean().backward()
            optimizer.step()
            generator_optimizer.zero_grad()
            softplus(-model(fake)).mean().backward()
            generator_optimizer.step()
        """,
        ("-model(fake)", "-model(fake.detach())"),
        "missing-grad",
        backwards=2,
        updates=2,
    ),
    "gradient penalty": Idiom(
        """
        for _ in range(STEPS):
            optimizer.zero_grad()
            inputs = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            (loss() + (slope.norm(dim=1) - 1).square().mean()).backward()
            optimizer.step()
        """,
        (", create_graph=True", ""),
        "constant-term",
    ),
    "adversarial training": Idiom(
        """
        for _ in range(STEPS):
            optimizer.zero_grad()
            noise = torch.zeros_like(x, requires_grad=True)
            nn.functional.mse_loss(model(x + noise), y).backward()
            attacked = x + 0.5 * noise.grad.sign()
            model.zero_grad()
            nn.functional.mse_loss(model(attacked), y).backward()
            optimizer.step()
        """,
        ("model.zero_grad()", "pass"),
        "leaked-grad",
        backwards=2,
    ),
    "MAML": Idiom(
        """
        def error(weights, rows):
            return nn.functional.mse_loss(torch.func.functional_call(model, weights, x[rows]), y[rows])
        for _ in range(STEPS):
            optimizer.zero_grad()
            for task in torch.randperm(16).split(8):
                fast = dict(model.named_parameters())
                for _ in range(2):
                    slopes = torch.autograd.grad(error(fast, task[:4]), list(fast.values()), create_graph=True)
                    fast = {name: weight - 0.1 * slope for (name, weight), slope in zip(fast.items(), slopes)}
                error(fast, task[4:]).backward()
            optimizer.step()
        """,
        ("optimizer.zero_grad()", "pass"),
        "stale-grad",
        backwards=2,
    ),
    "SAM": Idiom(
        """
        def find_gradient():
            optimizer.zero_grad()
            loss().backward()
        for _ in range(STEPS):
            find_gradient()
            with torch.no_grad():
                norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
                shifts = [0.05 * p.grad / norm for p in model.parameters()]
                for p, shift in zip(model.parameters(), shifts):
                    p.add_(shift)
            find_gradient()
            with torch.no_grad():
                for p, shift in zip(model.parameters(), shifts):
                    p.sub_(shift)
            optimizer.step()
        """,
        ("optimizer.zero_grad()", "pass"),
        "stale-grad",
        backwards=2,
    ),
    "checkpointing": checkpointing(False, ("(hidden)", "(hidden.detach())")),
    "reentrant checkpointing": checkpointing(True, (".clone().requires_grad_()", "")),
    "float32 master weights": Idiom(
        """
        model.bfloat16()
        masters = [p.detach().float().requires_grad_() for p in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.05)
        for _ in range(STEPS):
            model.zero_grad()
            nn.functional.mse_loss(model(x.bfloat16()).float(), y).backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.float()
            optimizer.step()
            with torch.no_grad():
                for master, p in zip(masters, model.parameters()):
                    p.copy_(master)
        """,
        ("model.zero_grad()", "optimizer.zero_grad()"),
        "stale-grad",
    ),
    "loss scaling": Idiom(
        """
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        """,
        ("scaler.unscale_(optimizer)", "pass"),
        "scaled-grad",
    ),
    "loss scaling by hand": Idiom(
        """
        for _ in range(STEPS):
            optimizer.zero_grad()
            (1024 * loss()).backward()
            for p in model.parameters():
                p.grad.div_(1024)
            optimizer.step()
        """,
        ("optimizer.zero_grad()", "pass"),
        "stale-grad",
    ),
    "frozen weights in the optimizer": Idiom(
        """
        for p in model[0].parameters():
            p.requires_grad = False
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        """,
        ("p.requires_grad", "p.require_grad"),
        "false-freeze",
    ),
    "straight-through estimate": Idiom(
        """
        for _ in range(STEPS):
            optimizer.zero_grad()
            hidden = 4 * model[:2](x)
            rounded = hidden + (hidden.round() - hidden).detach()
            nn.functional.mse_loss(model[2](rounded), y).backward()
            optimizer.step()
        """,
        ("hidden + (hidden.round() - hidden).detach()", "hidden.round()"),
        "dead-grad",
    ),
    "target network": Idiom(
        """
        import copy
        target = copy.deepcopy(model).requires_grad_(False)
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y + 0.9 * target(x.roll(1, 0))).backward()
            optimizer.step()
            target.load_state_dict(model.state_dict())
        """,
        ("target.load_state_dict(model.", "model.load_state_dict(target."),
        "lost-update",
    ),
    "idle experts": Idiom(
        """
        experts = nn.ModuleList(nn.Linear(1, 1) for _ in range(4))
        optimizer = torch.optim.Adam([*model.parameters(), *experts.parameters()], lr=0.01)
        for step in range(STEPS):
            optimizer.zero_grad()
            nn.functional.mse_loss(experts[step % 4](model(x)), y).backward()
            optimizer.step()
        """,
        ("optimizer.zero_grad()", "model.zero_grad()"),
        "stale-grad",
    ),
    "functional update": Idiom(
        """
        w = torch.randn(4, 1, requires_grad=True)
        for _ in range(STEPS):
            (x @ w - y).square().mean().backward()
            with torch.no_grad():
                w = w - 0.1 * w.grad
            w.requires_grad_()
        """,
        ("w.requires_grad_()", "pass"),
        "rebound-leaf",
        updates=0,  # no leaf is ever changed
    ),
    "optimized input": Idiom(
        """
        x.requires_grad_()
        optimizer = torch.optim.Adam([x], lr=0.01)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        """,
        ("optimizer.zero_grad()", "model.zero_grad()"),
        "stale-grad",
    ),
}


def program(idiom):
    return f"{SGD}STEPS = {STEPS}\n{textwrap.dedent(idiom.loop)}"


@pytest.mark.parametrize("name", IDIOMS)
def test_the_idiom_is_silent_and_counted_exactly(run, name):
    idiom = IDIOMS[name]
    report = run(program(idiom)).report
    assert (report.findings, report.backwards, report.updates) == ([], idiom.backwards * STEPS, idiom.updates * STEPS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", IDIOMS)
def test_its_faulty_twin_is_caught(run, name):
    idiom = IDIOMS[name]
    text = program(idiom)
    assert text.count(idiom.slip[0]) == 1
    assert run(text.replace(*idiom.slip), raises=RuntimeError).rules == [idiom.rule]


@pytest.mark.parametrize("clears", [True, False])
def test_threads_that_train_separate_models(run, clears):
    loop = f"""
        import copy, threading
        together = threading.Barrier(2, timeout=60)
        def train(net, clears):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
            for _ in range(30):
                together.wait()
                if clears: optimizer.zero_grad()
                nn.functional.mse_loss(net(x), y).backward()
                optimizer.step()
        threads = [threading.Thread(target=train, args=(copy.deepcopy(model), each)) for each in (True, {clears})]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """
    outcome = run(SGD, loop)
    assert (outcome.rules, outcome.report.backwards, outcome.report.updates) == (["stale-grad"] * (not clears), 60, 60)
