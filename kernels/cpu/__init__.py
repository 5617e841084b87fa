"""The CPU engine: vector LLVM IR, compiled by llvmlite."""
