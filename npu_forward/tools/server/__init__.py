"""The daemon behind forward-serve.

In the HTTP process, `daemon` starts `app`. A dialect reads a request, `http.replies` has the generation layer prepare
it, and `service` passes its jobs to the `engine` process, which sees only token ids.
"""
