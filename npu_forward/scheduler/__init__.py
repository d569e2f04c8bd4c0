"""Decisions, as pure code: costs and counts go in, plans come out. Nothing here reads a clock."""
