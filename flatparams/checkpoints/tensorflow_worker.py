"""A script that does all that needs TensorFlow. It answers each line of JSON on its input with one on its output.

It is a process of its own because TensorFlow's copy of LLVM can crash beside Triton's, and it imports nothing else.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

import numpy as np

_SHARD_BYTES = 256 << 20  # TensorFlow writes a shard from memory


def describe(tf: Any, prefix: str) -> dict[str, tuple[str, list[int]]]:
    reader = tf.train.load_checkpoint(prefix)
    shapes = reader.get_variable_to_shape_map()
    return {name: (dtype.name, shapes[name]) for name, dtype in sorted(reader.get_variable_to_dtype_map().items())}


def _restore(tf: Any, prefix: str, name: str, dtype: str) -> Any:
    return tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[tf.as_dtype(dtype)])[
        0
    ]


def unpack(tf: Any, prefix: str, path: str, tensors: list[tuple[str, str, int]]) -> None:
    """Writes the values of each (name, dtype, offset) to a plain file."""
    with open(path, "r+b") as stream:
        for name, dtype, offset in tensors:
            stream.seek(offset)
            stream.write(np.asarray(_restore(tf, prefix, name, dtype)).reshape(-1).view(np.uint8).data)


def pack(tf: Any, prefix: str, path: str, tensors: list[Any], source: str, copied: dict[str, str]) -> None:
    """Saves each (name, dtype, shape) that lies in turn in a plain file, and the `copied` ones of `source`."""
    shards: list[str] = []
    held = {name: _restore(tf, source, name, dtype) for name, dtype in copied.items()}
    size = 0
    with open(path, "rb") as stream:
        for number, (name, dtype, shape) in enumerate(tensors, 1):
            values = np.empty(shape, tf.as_dtype(dtype).as_numpy_dtype)
            size += stream.readinto(values.reshape(-1).view(np.uint8).data)
            held[name] = tf.constant(values)
            if size >= _SHARD_BYTES or number == len(tensors):
                shards.append(os.path.join(f"{path}-shards", str(len(shards))))
                tf.raw_ops.SaveV2(
                    prefix=shards[-1],
                    tensor_names=list(held),
                    shape_and_slices=[""] * len(held),
                    tensors=[*held.values()],
                )
                held, size = {}, 0
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=prefix, delete_old_dirs=True)


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    tf = importlib.import_module("tensorflow")
    jobs: dict[str, Any] = {"describe": describe, "unpack": unpack, "pack": pack}
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        try:
            reply = {"result": jobs[job](tf, *arguments)}
        except Exception as error:
            reply = {"error": getattr(error, "message", None) or str(error)}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    serve()
