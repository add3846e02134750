"""This module holds the training program that the rules' examples share, and applies each rule's changes to it.

`Rule` calls `changed` to build a correct program and a faulty one, which `gradwatch explain` prints and the tests run.
A change is written like a diff, with a mark and a space before each line of code:

    - a line to remove
    + a line to add, after the last line that was quoted
      a line to leave as it is, which only says where the next `+` goes

Lines are quoted in the program's order and with its indentation. A quotation that ends in `…` gives only the start.
"""

import textwrap

SHARED_PROGRAM = """\
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
x, y = torch.randn(16, 4), torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()"""


def changed(program: str, change: str) -> str:
    """Return the program with a change applied. Raise `ValueError` if the change quotes a line that is not there."""
    done: list[str] = []
    remaining = program.splitlines()
    for line in textwrap.dedent(change).strip("\n").splitlines():
        mark, code = line[:1], line[2:]
        if mark == "+":
            done.append(code)
            continue
        index = _index_of(code, remaining)
        done += remaining[:index] if mark == "-" else remaining[: index + 1]
        remaining = remaining[index + 1 :]
    return "\n".join(done + remaining)


def _index_of(code: str, lines: list[str]) -> int:
    for index, line in enumerate(lines):
        if line == code or (code.endswith("…") and line.startswith(code[:-1].rstrip())):
            return index
    raise ValueError(f"an example's change names the line {code!r}, which is not in the rest of its program")
