"""Recordings and transcripts, whatever model turns the one into the other."""
