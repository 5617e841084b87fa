"""The torch functions that fuse, written on the ops of kernels/ops.py. Each also serves as a method, in place too."""

from .creation import cast, seeded_normal
from .elementwise import compute
from .matrices import orthogonalize
from .reductions import ranked_sum, total
from .table import FUNCTIONS, apply

__all__ = ["FUNCTIONS", "apply", "cast", "compute", "orthogonalize", "ranked_sum", "seeded_normal", "total"]
