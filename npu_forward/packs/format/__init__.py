"""A pack on disk: its manifest and tensor files, and how one is opened and written."""
