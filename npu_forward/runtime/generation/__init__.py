"""Turns a request into jobs, and their tokens into events. Every interface that generates text calls it."""
