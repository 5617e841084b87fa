"""Optimizers whose step is one kernel. Each is a `torch.optim.Optimizer`."""

from .adam import Adam, Adamax, AdamW, NAdam, RAdam
from .adaptive import Adadelta, Adagrad, RMSprop
from .lamb import LAMB
from .lion import Lion
from .mezo import MeZO
from .muon import Muon
from .optimizer import RuleOptimizer
from .sam import SAM
from .sgd import SGD
from .sparse_adam import SparseAdam

__all__ = [
    "LAMB",
    "SAM",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "MeZO",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "RuleOptimizer",
    "SparseAdam",
]
