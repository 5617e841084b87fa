"""A live model's parameters and gradients as Vectors."""
