"""The `xdna` backend: launches on AMD's NPU, and the kernels that they need. Only `xrt` imports pyxrt."""
