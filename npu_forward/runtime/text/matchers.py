"""llguidance's matchers, which follow a text through a grammar."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer


def new_matcher(tokens: LLTokenizer, lark: str, fuel: int | None = None) -> LLMatcher:
    """A grammar that does not compile gives a matcher that is in error. `fuel` limits the work of a step."""
    return LLMatcher(tokens, lark, log_level=0, limits=LLParserLimits(verbose_errors=False, step_lexer_fuel=fuel))


def reason_of(matcher: LLMatcher) -> str:
    """The matcher's error, without its place in a grammar that the user has never seen."""
    lines = matcher.get_error().splitlines()
    detail = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
    return re.sub(r"^at \d+\(\d+\): ", "", detail)
