"""The names that TensorFlow, Keras and Flax give to running statistics, which a merge must not extrapolate."""

from __future__ import annotations

import re

_NORMALIZATION = (
    r"(^|[/.])((moving|adapt|renorm)_(mean|var|variance|stddev)|batch_stats)([/.:]|$)|/(mean|variance)(:0)?$"
)
# An optimizer takes the root of some of its slots too.
_SLOTS = r"\.OPTIMIZER_SLOT/(?!.*/average/)|/(Adam|RMSProp|Adagrad|Adadelta|Ftrl|adam_[mv])(_\d)?$|^beta\d_power$"
_KERAS_SLOTS = r"/.+_(momentum|velocity|velocity_hat|accumulator|accumulated_\w+|row_var|col_var)$"
_RUNNING = re.compile(f"{_NORMALIZATION}|{_SLOTS}|{_KERAS_SLOTS}")


def is_running(name: str) -> bool:
    return bool(_RUNNING.search(name))
