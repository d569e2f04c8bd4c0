"""Whisper, on the launches and the attention kernel of the language models."""
