"""From what a user calls a model to an open pack."""
