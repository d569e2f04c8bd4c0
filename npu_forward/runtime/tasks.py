"""What a model can be asked to do."""

from enum import Enum


class Task(Enum):
    """Each value is the verb, and what users call a model that does it."""

    GENERATE = "chat", "language model"
    TRANSCRIBE = "transcribe", "speech model"

    def __init__(self, verb: str, noun: str) -> None:
        self.verb, self.noun = verb, noun

    def refusal(self, model: str, asked: "Task") -> str:
        """For a model of this task that is asked for another."""
        return f"{model} is a {self.noun} and cannot {asked.verb}"
