"""Whisper's host steps. Its launches and its attention are those of every other model."""
