"""This module implements `--pdb`: it opens the program's debugger as if `breakpoint()` stood on the user's current
line.

The dispatcher calls it once a finding has asked for the debugger, and no backward pass is running.
"""

from __future__ import annotations

import ast
import sys
from types import FrameType

from gradwatch.observe.naming.sites import Author, author, stack


def open_at(frame: FrameType) -> None:
    """Call `sys.breakpointhook` from generated code that has the file, line, name and variables of the user's innermost
    frame. A function's local variables are copied, so assigning to them at the prompt has no effect.

    A debugger that was told to stop in the real frame would get there only after the update.
    """
    frames = stack(frame)
    user = next((above for above in frames if author(above.f_code.co_filename) is Author.USER), frames[0])
    tree = ast.parse("__import__('sys').breakpointhook()\npass")
    # Before Python 3.13, pdb stops at the next line that begins, and from then on in the line of the call.
    call_line = user.f_lineno + 1 if sys.version_info < (3, 13) else user.f_lineno
    for statement, line in zip(tree.body, (call_line, user.f_lineno)):
        for node in ast.walk(statement):
            if hasattr(node, "lineno"):
                node.lineno = node.end_lineno = line  # type: ignore[attr-defined]
    code = compile(tree, user.f_code.co_filename, "exec").replace(co_name=user.f_code.co_name)
    exec(code, user.f_globals, user.f_globals if user.f_code.co_name == "<module>" else dict(user.f_locals))
