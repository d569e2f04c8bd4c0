"""From float matrices to the integers and scales that a pack holds."""
