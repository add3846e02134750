"""A fault begins at the step that its finding gives, or within its range, counted in its own model's updates."""

import pytest
from programs import MODEL

GAN = """
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
critic = nn.Linear(1, 1)
for_critic = torch.optim.SGD(critic.parameters(), lr=0.01)
for iteration in range(30):
    for_critic.zero_grad()
    (critic(model(x).detach()) - critic(y) - 1).square().mean().backward()
    for_critic.step()
    if iteration % 3 == 2:
        model.zero_grad()
        for part in x.chunk({passes}):
            critic(model(part)).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("passes", [1, 2])
def test_a_generators_left_out_layer_does_not_begin_at_its_critics_step(run, passes):
    finding = run(MODEL, GAN.format(passes=passes)).only("unoptimized-param")
    assert (finding.first_step, finding.count, finding.last_well) == (1, 10, None)
