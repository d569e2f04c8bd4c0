"""GGUF files, read back into the checkpoints that llama.cpp made them from."""
