"""What happens to every request, in any dialect: guards, limits, streaming and errors."""
