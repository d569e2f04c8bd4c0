"""Weight packs: their format, how checkpoints become packs, and the store that keeps them."""
