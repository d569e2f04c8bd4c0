"""Each kind of model: how it is recognised, imported and laid out as a program."""
