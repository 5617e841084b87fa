"""The CUDA engine: generated Triton, launched through the driver."""
