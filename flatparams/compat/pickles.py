"""Private names that torch writes into its files. They are compared with a file's, and never looked up."""

PARAMETER_CALLS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
TYPED_CALLS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
UNTYPED_CALL = "torch._utils._rebuild_tensor_v3"
SUBCLASS_CALL = "torch._tensor._rebuild_from_type_v2"  # also for a plain tensor that has attributes
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
