"""How many gradients `backward_step` keeps at once. A hook that counted them would make it keep all."""

import contextlib
import functools
from unittest import mock

from flatparams.optim.buckets import Sweep


@contextlib.contextmanager
def live_shares():
    """Gives a list, which gets the share of the elements that have a gradient whenever one arrives for a bucket."""
    shares, arrive = [], Sweep._arrive

    @functools.wraps(arrive)
    def counting(sweep, *arguments):
        trained = [parameter for parameter in sweep.buckets.parameters if parameter.requires_grad]
        shares.append(sum(p.numel() for p in trained if p.grad is not None) / sum(p.numel() for p in trained))
        arrive(sweep, *arguments)

    with mock.patch.object(Sweep, "_arrive", counting):
        yield shares
