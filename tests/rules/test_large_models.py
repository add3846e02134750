"""A large model has only the fewest of its first steps sampled."""

import pytest

LARGE = """
import torch
from torch import nn
torch.manual_seed(0)
def tower():
    return nn.ParameterList(torch.randn(2) for _ in range(520))
def size(tensors):
    return torch.stack(list(tensors)).float().square().sum()
"""


@pytest.mark.parametrize(("keeps_remainder", "rules"), [(True, []), (False, ["lost-update"])])
def test_updates_that_add_up_to_a_move_are_not_lost(run, keeps_remainder, rules):
    program = f"""
        class Compensated(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    wanted = self.state[p].get("wanted", p.float()) - 1e-4 * p.grad.float()
                    p.copy_(wanted)
                    if {keeps_remainder}:
                        self.state[p]["wanted"] = wanted
        gains = [torch.ones(2, dtype=torch.bfloat16, requires_grad=True) for _ in range(520)]
        optimizer = Compensated(gains, dict())
        for _ in range(30):
            optimizer.zero_grad()
            size(gains).backward()
            optimizer.step()
    """
    assert run(LARGE, program).rules == rules


@pytest.mark.parametrize("switch", [8, 20])
def test_a_task_that_is_left_with_its_gradient_is_reported(run, switch):
    program = f"""
        towers = nn.ModuleList([tower(), tower()])
        optimizer = torch.optim.SGD(towers.parameters(), lr=0.01)
        for step in range({switch} + 8):
            task = towers[step >= {switch}]
            task.zero_grad()
            size(task).backward()
            optimizer.step()
    """
    assert run(LARGE, program).rules == ["ghost-update"]


def test_weights_that_are_restored_every_few_steps_are_reported(run):
    program = """
        online, target = tower(), tower()
        target.load_state_dict(online.state_dict())
        optimizer = torch.optim.SGD(online.parameters(), lr=0.01)
        for step in range(1, 19):
            optimizer.zero_grad()
            size(online).backward()
            optimizer.step()
            if step % 3 == 0:
                online.load_state_dict(target.state_dict())
    """
    assert run(LARGE, program).rules == ["lost-update"]
