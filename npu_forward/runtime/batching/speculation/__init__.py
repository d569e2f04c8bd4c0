"""Guesses tokens for the spare rows of a pass. A guess is kept only if the sampler draws it, so no answer changes."""
