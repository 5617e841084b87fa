"""Processes that stay up and run one check after another, joined by gloo on loopback."""

import datetime
import functools
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

# Each rank is forked from a process that has imported these, since importing costs more than all the checks.
PRELOADED = [
    "pytest",
    "llvmlite.binding",
    "flatparams.optim",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
]
PATIENCE = 300  # in seconds; a rank that waits longer has hung


def starter(method):
    multiprocessing.set_forkserver_preload(PRELOADED)
    return multiprocessing.get_context(method)


def _serve(rank, size, folder, pipe, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    while True:
        try:
            check, arguments, keywords = pipe.recv()
            torch.manual_seed(0)
            check(*arguments, **keywords)
            pipe.send(None)
        except EOFError:
            return
        except BaseException:
            pipe.send(f"On rank {rank} of {size}:\n{traceback.format_exc()}")


class Ranks:
    def __init__(self, size, backend):
        self.size, self.backend, self.processes = size, backend, []

    def _start(self):
        context = starter("forkserver")
        self.folder, self.pipes = tempfile.TemporaryDirectory(), []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.folder.name, theirs, self.backend
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, check, *arguments, **keywords):
        """Calls a module's function on every rank. After a failure the ranks are out of step, so they start again."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((check, arguments, keywords))
        pending = set(self.pipes)
        while pending:
            ready = wait(pending, PATIENCE)
            try:
                failure = next(filter(None, [pipe.recv() for pipe in ready]), None) if ready else "A rank hung."
            except EOFError:
                failure = "A rank died."
            if failure:
                self._stop()
                pytest.fail(failure, pytrace=False)
            pending.difference_update(ready)

    def _stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


@functools.cache
def ranks(size, backend="gloo"):
    return Ranks(size, backend)


class _Named:
    """Pickles as the function under a test's wrapper."""

    def __init__(self, test):
        self.module, self.name = test.__module__, test.__name__

    def __call__(self, **keywords):
        getattr(__import__(self.module), self.name).__wrapped__(**keywords)


def on_ranks(size, backend="gloo"):
    """Makes a test's body run on each of `size` ranks. Its arguments are pickled."""

    def decorate(test):
        @functools.wraps(test)
        def run(**keywords):
            ranks(size, backend).run(_Named(test), **keywords)

        return run

    return decorate
