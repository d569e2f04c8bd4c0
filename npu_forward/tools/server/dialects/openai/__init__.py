"""OpenAI's dialect: its requests, replies and errors. Nothing outside this folder knows their shapes."""

from npu_forward.tools.server.dialects.openai.endpoints import routes

__all__ = ["routes"]
