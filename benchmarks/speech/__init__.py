"""Whisper beside openai-whisper and faster-whisper. Each module is a command: `python -m benchmarks.speech.speed`."""
