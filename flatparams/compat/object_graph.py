"""The private key under which a TensorFlow checkpoint describes its objects. Without it, variables go by their keys."""

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
