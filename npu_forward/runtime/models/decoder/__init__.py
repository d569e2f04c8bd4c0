"""Language models: their families, their import, and the one forward pass."""
