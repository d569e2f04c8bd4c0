"""Keys and values in pages, and the ways in which sequences share them or make do with fewer."""
