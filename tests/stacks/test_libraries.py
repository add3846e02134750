"""Libraries that treat gradients in ways of their own, each with a correct run and a faulty one."""

import pytest
from programs import MODEL, SGD

PYRO = """
import pyro
import pyro.distributions as dist
pyro.clear_param_store()
def generate():
    pyro.module("model", model)
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal({mean} + shift, 1.0).to_event(1), obs=y)
def guide():
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    pyro.sample("shift", dist.Normal(pyro.param("centre", torch.tensor(0.0)), scale))
svi = pyro.infer.SVI(generate, guide, pyro.optim.{optimizer}(dict(lr=0.01)), pyro.infer.Trace_ELBO())
for _ in range(40):
    svi.step()
"""
OPACUS = """
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import wrap_data_loader
rows = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=8)
options = dict(module=model, optimizer=optimizer, data_loader=rows, noise_multiplier=0.5, max_grad_norm=1.0)
criterion = nn.MSELoss()
def make_private(**more):
    return PrivacyEngine().make_private(poisson_sampling=False, **options, **more)
def train():
    for _ in range(15):
        for inputs, targets in rows:
            optimizer.zero_grad()
            criterion(model(inputs), targets).backward()
            optimizer.step()
"""
PRIVATE = {
    "hooks": ("model, optimizer, rows = make_private()", 30),
    "virtual batches": (
        "model, optimizer, rows = make_private()\n"
        "rows = wrap_data_loader(data_loader=rows, max_batch_size=4, optimizer=optimizer)",
        60,
    ),
    "ghost clipping": (
        "y.squeeze_(1)\nmodel.append(nn.Flatten(0))\n"
        "model, optimizer, criterion, rows = make_private(criterion=criterion, grad_sample_mode='ghost')",
        60,
    ),
}
SAM = """
from pytorch_optimizer import SAM
optimizer = SAM(model.parameters(), torch.optim.SGD, lr=0.01)
for _ in range(40):
    loss().backward()
    optimizer.first_step(zero_grad={clears})
    loss().backward()
    optimizer.second_step(zero_grad={clears})
"""
OPTIMIZERS = {
    "pytorch_optimizer": "optimizer = pytorch_optimizer.Lookahead(torch.optim.Adam(model.parameters(), lr=1e-3))",
    "schedulefree": "optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=1e-3)\noptimizer.train()",
}
# The arguments, the steps to learn for, and the backward passes that these make.
AGENTS = {
    "PPO": ("'CartPole-v1', n_steps=32, batch_size=16, n_epochs=4", 96, 3 * 4 * 2),
    "DQN": ("'CartPole-v1', learning_starts=20, train_freq=2, buffer_size=200, target_update_interval=16", 80, 30),
    "SAC": ("'Pendulum-v1', learning_starts=20, batch_size=8, buffer_size=200", 50, 30 * 3),
}


@pytest.mark.parametrize("optimizer", ["Adam", "ClippedAdam"])
def test_pyro_has_one_optimizer_for_each_parameter(run, optimizer):
    pytest.importorskip("pyro")
    report = run(MODEL, PYRO.format(mean="model(x)", optimizer=optimizer)).report
    assert (report.findings, report.backwards, report.updates) == ([], 40, 40)


def test_a_layer_that_pyro_was_not_told_of(run):
    pytest.importorskip("pyro")
    outcome = run(MODEL, "extra = nn.Linear(1, 1)", PYRO.format(mean="extra(model(x))", optimizer="Adam"))
    assert sorted(outcome.only("unoptimized-param").tensors) == ["extra.bias", "extra.weight"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", PRIVATE)
def test_opacus(run, kind):
    pytest.importorskip("opacus")
    setup, backwards = PRIVATE[kind]
    report = run(SGD, OPACUS, setup, "train()").report
    assert (report.findings, report.backwards, report.updates) == ([], backwards, 30)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_opacus_with_a_learning_rate_of_zero(run):
    pytest.importorskip("opacus")
    assert run(SGD.replace("lr=0.01", "lr=0.0"), OPACUS, PRIVATE["hooks"][0], "train()").rules == ["lost-update"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("clears", [True, False])
def test_captum_between_steps(run, clears):
    pytest.importorskip("captum")
    loop = f"""
        from captum.attr import IntegratedGradients, LayerGradientXActivation, Saliency
        methods = [Saliency(model), IntegratedGradients(model), LayerGradientXActivation(model, model[0])]
        for step in range(30):
            if {clears}: optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            methods[step % 3].attribute(x[:2].clone(), target=0)
    """
    outcome = run(SGD, loop)
    assert (outcome.rules, outcome.report.backwards, outcome.report.updates) == (["stale-grad"] * (not clears), 30, 30)


@pytest.mark.parametrize("agent", AGENTS)
def test_stable_baselines(run, agent):
    pytest.importorskip("stable_baselines3")
    arguments, steps, backwards = AGENTS[agent]
    program = f"""
        from stable_baselines3 import {agent}
        agent = {agent}("MlpPolicy", {arguments}, policy_kwargs=dict(net_arch=[16]), seed=0, device="cpu")
        agent.learn({steps})
    """
    outcome = run(program)
    assert (outcome.rules, outcome.report.backwards, outcome.report.updates) == ([], backwards, backwards)


def test_stable_baselines_with_a_detached_feature_extractor(run):
    pytest.importorskip("stable_baselines3")
    program = """
        import torch
        from stable_baselines3 import A2C
        from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
        class Features(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 8)
                self.layer = torch.nn.Linear(4, 8)
            def forward(self, observations):
                return self.layer(observations).detach()
        options = dict(features_extractor_class=Features, net_arch=[16])
        agent = A2C("MlpPolicy", "CartPole-v1", n_steps=4, policy_kwargs=options, seed=0, device="cpu")
        agent.learn(160)
    """
    finding = run(program).only("missing-grad")
    assert sorted(name.split(".")[-2:] for name in finding.tensors) == [["layer", "bias"], ["layer", "weight"]]


def test_packaged_sam_bypasses_step(run):
    pytest.importorskip("pytorch_optimizer")
    report = run(MODEL, SAM.format(clears=True)).report
    assert (report.findings, report.backwards, report.updates) == ([], 80, 40)
    assert run(MODEL, SAM.format(clears=False)).rules == ["stale-grad"]


@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize("package", OPTIMIZERS)
def test_other_optimizers_make_one_update_a_step(run, package, clears):
    pytest.importorskip(package)
    loop = f"""
        for _ in range(40):
            if {clears}: optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    """
    outcome = run(MODEL, f"import {package}", OPTIMIZERS[package], loop)
    assert (outcome.rules, outcome.report.backwards, outcome.report.updates) == (["stale-grad"] * (not clears), 40, 40)
