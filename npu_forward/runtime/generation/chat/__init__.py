"""Chat on top of text, in no API's dialect: tools, reasoning and structured answers."""
