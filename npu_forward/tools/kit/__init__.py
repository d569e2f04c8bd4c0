"""npu-kit: everything around running a model."""
