"""Word offsets in the frame that the runtime fills and kernels read; csrc/call.h describes it."""

from .. import _runtime

HEADER = {name: offset for offset, name in enumerate(_runtime.HEADER)}
FIELDS = {name: offset for offset, name in enumerate(_runtime.FIELDS)}
FIRST_RECORD = len(HEADER)
FIRST_POINTER = len(FIELDS)
FIRST_SCALAR = 1
