"""The int8 product on CPU cores, and the order of the weights that it reads."""
