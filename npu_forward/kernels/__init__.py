"""The launch contract, its backends, and the compiled host steps that run between launches."""
