"""The daemon behind forward-serve.

HTTP process: `daemon` starts `app`, behind `guard`. A dialect (`openai`) turns a request into a job for
`generation`, which talks to `supervisor`. Engine process: `worker`, which knows only `messages`.
"""
