"""Runs jobs, which are token ids in and token ids out, many to a pass."""
