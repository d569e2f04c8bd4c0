"""What all models in a process share: the threads, the launcher with its NPU contexts, and the memory."""
