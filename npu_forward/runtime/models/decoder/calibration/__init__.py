"""Calibrated import: the engine reads a short text through each layer before that layer is quantised."""
