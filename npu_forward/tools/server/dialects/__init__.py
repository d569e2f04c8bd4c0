"""Each API's shapes for requests, replies and errors."""

from npu_forward.tools.server.dialects.openai import OPENAI

DIALECTS = [OPENAI]  # a path that is nobody's gets the first one's errors
