"""Each API's shapes for requests, replies and errors."""
