"""Models at work: the forward pass, its cache, sampling and the engine, with text on top."""
