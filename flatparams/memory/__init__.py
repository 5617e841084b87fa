"""What tensors look like and where they lie: layouts, and the operands that kernels walk."""
