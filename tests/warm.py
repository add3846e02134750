"""Runs `python -m gradwatch` in a fork of a process that has imported torch, which saves seconds for each test."""

import atexit
import functools
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack


@functools.cache
def _server(environment):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, __file__, str(theirs.fileno())]
    process = subprocess.Popen(command, env=dict(environment), pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    theirs.close()
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def run(folder, words, environment, timeout=180):
    """Give what `subprocess.run` would, with the output captured as text."""
    ours, theirs = socket.socketpair()
    with ExitStack() as stack, ours:
        streams = [stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(2)]
        lasting = tuple(item for item in environment.items() if item[0] != "PYTEST_CURRENT_TEST")
        with theirs:
            request = json.dumps([os.path.abspath(folder), words]).encode()
            socket.send_fds(_server(lasting), [request], [theirs.fileno(), *(stream.fileno() for stream in streams)])
        ours.settimeout(timeout)
        status = int(ours.recv(16))
        for stream in streams:
            stream.seek(0)
        return subprocess.CompletedProcess(words, status, *(stream.read() for stream in streams))


def _serve(connection):
    """Return only in a child that is to run a command. Its parent reports how it ended."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, 1 << 16, 3)
        if not request:
            os._exit(0)
        if not (child := os.fork()):
            connection.close()
            for descriptor, number in zip(descriptors[1:], (1, 2)):
                os.dup2(descriptor, number)
            for descriptor in descriptors:
                os.close(descriptor)
            return json.loads(request)
        os.write(descriptors[0], str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    import gc

    import numpy
    import torch._dynamo  # the first optimizer would import it

    gc.freeze()  # or each child's last collection would copy every page
    folder, sys.argv[1:] = _serve(socket.socket(fileno=int(sys.argv[1])))
    os.chdir(folder)
    sys.path[0] = os.getcwd()
    torch.seed()
    numpy.random.seed()
    runpy.run_module("gradwatch", run_name="__main__", alter_sys=True)
