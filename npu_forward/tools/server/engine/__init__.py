"""The process that runs the model, and the HTTP process's side of it."""
