"""Finds the keywords of a schema that cannot be enforced, to skip them or to name them."""

from collections.abc import Callable
from typing import Any

MAX_PATTERN_LENGTH = 2048  # the work for each token can grow with the square of this

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "allOf", "oneOf")
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment")
_IDENTITY = "$id"  # which only references to other documents need
_OPTIONS = "x-guidance"  # llguidance's own, which are not the client's to set
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def outline_of(schema: dict[str, Any]) -> dict[str, Any]:
    """What is left of a tool's parameters when they are too complex: their names and plain types."""
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return {"type": "object"}
    outlines = {}
    for name, member in properties.items():
        kind = member.get("type") if isinstance(member, dict) else None
        outlines[name] = {"type": kind} if kind in _PLAIN_TYPES else {}
    return {"type": "object", "properties": outlines, "required": required if isinstance(required, list) else []}


class UnenforceableError(Exception):
    pass


class Pruner:
    def __init__(
        self, problem_with: Callable[[dict[str, Any]], str | None], is_strict: bool, may_skip_types: bool
    ) -> None:
        """`problem_with` gives the reason why a schema does not compile, or None."""
        self._problem_with, self._is_strict, self._may_skip_types = problem_with, is_strict, may_skip_types
        self._reasons: dict[str, str | None] = {}
        self.skipped: set[str] = set()

    def prune(self, schema: Any) -> Any:
        """The schema without annotations, and without what cannot be enforced. A strict one is refused instead."""
        if isinstance(schema, list):
            return [self.prune(member) for member in schema]
        if not isinstance(schema, dict):
            return schema
        pruned = {}
        for keyword, value in schema.items():
            if keyword in _ANNOTATIONS or keyword in (_OPTIONS, _IDENTITY) or not self._can_enforce(keyword, value):
                continue
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                value = {name: self.prune(member) for name, member in value.items()}
            pruned[keyword] = self.prune(value) if keyword in _SCHEMAS else value
        if "patternProperties" in schema and "patternProperties" not in pruned:
            pruned["additionalProperties"] = True  # or the keys that the patterns allowed would be lost
        return pruned

    def without_failing_properties(self, schema: dict[str, Any]) -> dict[str, Any]:
        """For an object whose keywords all pass alone, but not together. A property that fails may be anything."""
        definitions = {keyword: schema[keyword] for keyword in ("$defs", "definitions") if keyword in schema}
        properties = {}
        for name, member in schema.get("properties", {}).items():
            alone = definitions | {"allOf": [member], _OPTIONS: {"lenient": True}}
            properties[name] = {} if self._problem_with(alone) else member
        return schema | {"properties": properties}

    def _can_enforce(self, keyword: str, value: Any) -> bool:
        if (reason := self._reason_against(keyword, value)) is None:
            return True
        if self._is_strict or (keyword == "type" and not self._may_skip_types):
            raise UnenforceableError(f"{keyword}: {reason}")
        self.skipped.add(keyword)
        return False

    def _reason_against(self, keyword: str, value: Any) -> str | None:
        if keyword == "patternProperties" and isinstance(value, dict):
            return next(filter(None, (self._reason_against("pattern", pattern) for pattern in value)), None)
        if keyword in _NAMED_SCHEMAS:
            return None if isinstance(value, dict) else "it must be an object"
        if keyword in _SCHEMAS:
            return None
        if keyword == "$ref":
            return None if str(value).startswith("#") else "it points outside the schema"
        if keyword == "pattern" and len(str(value)) > MAX_PATTERN_LENGTH:
            return f"it is longer than the limit of {MAX_PATTERN_LENGTH} characters"
        key = repr((keyword, value))
        if key not in self._reasons:
            alone = {"type": "string", keyword: value} if keyword in ("pattern", "format") else {keyword: value}
            self._reasons[key] = self._problem_with(alone)
        return self._reasons[key]
