"""Text on top of token ids: tokenising, chat templates, and streaming with stop strings."""
