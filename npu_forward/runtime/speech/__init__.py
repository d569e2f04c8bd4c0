"""Speech to text with Whisper, on the launches and the attention kernel of the text models."""
