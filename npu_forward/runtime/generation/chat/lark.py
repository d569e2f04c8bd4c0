"""Writes the grammar of one turn, in llguidance's Lark: optional reasoning, then content or tool calls."""

import json

from npu_forward.runtime.generation.chat import formats
from npu_forward.runtime.generation.chat.formats import CallFormat, Layout, marker_id
from npu_forward.runtime.generation.request import NO_PARAMETERS, Tool, Wishes
from npu_forward.runtime.generation.schemas.compiler import Subject, compile_schemas
from npu_forward.runtime.text.tokenizer import Tokenizer

_TERMINALS = [
    "TEXT: /(?s:.*)/",
    r"PROSE: /(\s*[^\[{\s](?s:.*))?/",  # text that does not begin as JSON does
    r"SPACE: /[ \n]{1,2}/",
]


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""


def _talk(style: CallFormat | None) -> str:
    """Free text that cannot be taken for a call without its marker."""
    return "PROSE" if style and style.unmarked else "TEXT"


def _subjects(tools: list[Tool], wishes: Wishes) -> list[Subject]:
    """The schema of each tool's arguments, and then the content's, if there is one."""
    subjects = [
        Subject({"type": "object"} | (tool.parameters or NO_PARAMETERS), tool.strict, tool.name) for tool in tools
    ]
    if wishes.schema is not None:
        subjects.append(Subject(wishes.schema, wishes.is_strict))
    return subjects


class _Writer:
    """Each method returns a Lark expression, and adds the rules that it refers to to `rules`."""

    def __init__(self, tokenizer: Tokenizer, wishes: Wishes) -> None:
        self._tokenizer, self._wishes = tokenizer, wishes
        self._tools = wishes.required or wishes.tools
        subjects = _subjects(self._tools, wishes)
        # By tool name. The content's schema is under None.
        self.schemas = dict(zip([subject.tool for subject in subjects], compile_schemas(subjects), strict=True))
        self.rules: list[str] = []

    def tagged(self, layout: Layout) -> str:
        """The turn of a model that puts tags around reasoning and calls."""
        wishes = self._wishes
        style = layout.calls if self._tools else None
        answers = []
        if not wishes.required:
            answers.append(self._content(free=_talk(style)))
        if style:
            may_talk_first = not wishes.required and wishes.schema is None
            answers.append(self._calls(style, after_text=may_talk_first))
        answer = self._rule(" | ".join(answers))
        if not layout.reasoning:
            return f"SPACE? {answer}" if layout.follows_reasoning else answer
        rest_of_reasoning = f"{self._text_until(layout.reasoning.closing)} SPACE?"
        if layout.is_reasoning:
            return f"{rest_of_reasoning} {answer}"
        return f"({self._marker(layout.reasoning.opening)} {rest_of_reasoning})? {answer}"

    def channels(self, layout: Layout) -> str:
        """GPT-OSS's turn: perhaps a message of analysis, and then a call or the final message."""
        if layout.written:
            return self._content(free="TEXT")
        names = formats.START, formats.CHANNEL, formats.CONSTRAIN, formats.MESSAGE
        start, channel, constrain, message = map(self._marker, names)
        answers = []
        for tool in self._tools:
            header = _literal(f"commentary to=functions.{tool.name} ")
            answers.append(f'{header} {constrain}? "json" {message} {self._json(tool)}')
        if not self._wishes.required:
            answers.append(f'"final" (" " {constrain} "json")? {message} {self._content(free="TEXT")}')
        analysis = f'"analysis" {message} {self._text_until(formats.END)} {start} "assistant" {channel}'
        return f"{channel} ({analysis})? ({' | '.join(answers)})"

    def _content(self, free: str) -> str:
        return self.schemas[None].start if None in self.schemas else free

    def _calls(self, style: CallFormat, after_text: bool) -> str:
        parallel = style.parallel and self._wishes.parallel
        body = self._rule(" | ".join(self._call(style, tool) for tool in self._tools))
        if style.body == "list":
            body = f'SPACE? "[" {body} (", " {body})* "]"' if parallel else f'SPACE? "[" {body} "]"'
        padding, opening = _literal(style.padding), self._marker(style.opening)
        after_opening = self._rule(f"{padding} {body} {padding} {self._marker(style.closing)}")
        first = opening
        if after_text and opening:
            # Text ends at any marker that the reader takes for an opening, so no call escapes its schema.
            starts = " | ".join(self._text_until(marker, _talk(style)) for marker in style.openings)
            first = f"({starts})?" if style.unmarked else f"({starts})"
        further = f"({padding} {opening} {after_opening})*" if parallel and style.body != "list" else ""
        return f"{first} {after_opening} {further}"

    def _call(self, style: CallFormat, tool: Tool) -> str:
        if style.body == "named":
            call_id = f"{self._marker(formats.CALL_ID)} /[a-zA-Z0-9]{{9}}/" if style.writes_ids else ""
            return f"{_literal(tool.name)} {call_id} {self._marker(formats.ARGS)} {self._json(tool)}"
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{style.arguments_key}": '
        return f'{_literal(head)} {self._json(tool)} "}}"'

    def _json(self, tool: Tool) -> str:
        return self.schemas[tool.name].start

    def _marker(self, marker: str) -> str:
        token = marker_id(self._tokenizer, marker)
        return _literal(marker) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str, text: str = "TEXT") -> str:
        """Text up to the marker, and the marker. Text could swallow a spelled one, so that rule has to be lazy."""
        is_spelled = marker_id(self._tokenizer, marker) is None
        return self._rule(f"{text} {self._marker(marker)}", "[lazy]" if is_spelled else "")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name


def write_grammar(tokenizer: Tokenizer, layout: Layout, wishes: Wishes) -> str:
    writer = _Writer(tokenizer, wishes)
    start = writer.channels(layout) if layout.calls is formats.HARMONY else writer.tagged(layout)
    schemas = dict.fromkeys(rules.lark for rules in writer.schemas.values())  # tools may have the same one
    return "\n".join([f"start: {start}", *writer.rules, *schemas, *_TERMINALS])
