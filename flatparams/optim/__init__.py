"""Optimizers whose step is one rule. Each is a `torch.optim.Optimizer`."""

from .adafactor import Adafactor
from .adam import Adam, Adamax, AdamW, NAdam, RAdam
from .adaptive import Adadelta, Adagrad, RMSprop
from .ademamix import AdEMAMix
from .came import CAME
from .coded import decoded_state
from .lamb import LAMB
from .lion import Lion
from .mezo import MeZO
from .muon import Muon
from .muon_adamw import MuonAdamW
from .optimizer import RuleOptimizer
from .prodigy import Prodigy
from .sam import SAM
from .schedule_free import AdamWScheduleFree
from .sgd import SGD
from .soap import SOAP
from .sparse_adam import SparseAdam

__all__ = [
    "CAME",
    "LAMB",
    "SAM",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "MeZO",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RuleOptimizer",
    "SparseAdam",
    "decoded_state",
]
