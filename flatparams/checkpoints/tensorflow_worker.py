"""All that needs TensorFlow, as jobs for a worker: its copy of LLVM can crash beside Triton's."""

# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

_SHARD_BYTES = 256 << 20  # TensorFlow writes a shard from memory


def describe(prefix: str, graph: str) -> dict[str, tuple[str, list[int], str]]:
    """The dtype, the shape and the variable's own name for each key, which may be only a position in a list."""
    reader = tf.train.load_checkpoint(prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    nodes = TrackableObjectGraph.FromString(reader.get_tensor(graph)).nodes if graph in shapes else ()
    names = {each.checkpoint_key: each.full_name for node in nodes for each in node.attributes}
    return {key: (dtype.name, shapes[key], names.get(key, "")) for key, dtype in sorted(dtypes.items())}


def _restore(prefix: str, name: str, dtype: str) -> Any:
    dtypes = [tf.as_dtype(dtype)]
    return tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=dtypes)[0]


def unpack(prefix: str, path: str, tensors: list[tuple[str, str, int]]) -> None:
    """Writes the values of each (name, dtype, offset) to a plain file."""
    with open(path, "r+b") as stream:
        for name, dtype, offset in tensors:
            stream.seek(offset)
            stream.write(np.asarray(_restore(prefix, name, dtype)).reshape(-1).view(np.uint8).data)


def pack(prefix: str, path: str, tensors: list[Any], source: str, copied: dict[str, str]) -> None:
    """Saves each (name, dtype, shape) that lies in turn in a plain file, and the `copied` ones of `source`."""
    shards: list[str] = []
    held = {name: _restore(source, name, dtype) for name, dtype in copied.items()}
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


JOBS = {"describe": describe, "unpack": unpack, "pack": pack}
