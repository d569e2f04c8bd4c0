"""The launch contract, and the backends that meet it."""
