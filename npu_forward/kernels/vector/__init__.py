"""Vector primitives: the only code that emits LLVM instructions. Kernels are written once, over these."""
