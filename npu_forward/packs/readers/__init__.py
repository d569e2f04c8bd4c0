"""Checkpoints as they are published: where they come from, and their file formats."""
