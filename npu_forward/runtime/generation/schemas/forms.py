"""Rewrites the many ways to spell an object, an array or a choice into the three that `RuleWriter` takes apart.

A rewritten schema never allows a value that the original forbids.
"""

from typing import Any
from urllib.parse import unquote

MOST_PROPERTIES = 63  # a rule's parameter has a bit for each that has been written, and one for any other key

_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "minProperties", "maxProperties"}
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
_SCALAR_KEYWORDS = {"minLength", "maxLength", "pattern", "format", "multipleOf"}
_SCALAR_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_OTHER_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_OTHER_KEYWORDS |= {"patternProperties", "prefixItems", "additionalItems"}
# All that llguidance enforces. The others have been pruned, or mean nothing to it.
_ENFORCED = _OBJECT_KEYWORDS | _ARRAY_KEYWORDS | _SCALAR_KEYWORDS | _OTHER_KEYWORDS
_ANYTHING: dict[str, Any] = {}
_NOTHING: dict[str, Any] = {"enum": []}


def is_plain_object(form: dict[str, Any]) -> bool:
    if form.get("type") != "object" or not form.keys() <= {"type", *_OBJECT_KEYWORDS}:
        return False
    properties = form.get("properties", {})
    least, most = form.get("minProperties", 0), form.get("maxProperties")
    has_other_keys = form.get("additionalProperties", False) is not False
    if least > len(properties) or most == 0 or (most is not None and has_other_keys):
        return False  # only the listed properties can be counted
    if most is not None and most < len(properties) and form.get("required"):
        return False  # optional properties could use up the places of required ones
    return len(properties) <= MOST_PROPERTIES and all(name in properties for name in form.get("required", []))


def is_plain_array(form: dict[str, Any]) -> bool:
    return form.get("type") == "array" and form.keys() <= {"type", *_ARRAY_KEYWORDS} and "items" in form


def is_choice(form: dict[str, Any]) -> bool:
    return form.keys() == {"anyOf"}


class Forms:
    """Of the parts of one schema. A part has the same form each time, so that a recursive schema has an end."""

    def __init__(self, root: dict[str, Any], is_lenient: bool) -> None:
        """If it `is_lenient`, oneOf is taken for anyOf, as llguidance then takes it."""
        self._root, self._is_lenient = root, is_lenient
        self._known: dict[int, tuple[Any, dict[str, Any]]] = {}  # by identity, with the part to keep that valid

    def of(self, schema: Any) -> dict[str, Any]:
        """A plain object, a plain array or a choice, if it can be written as one."""
        if not isinstance(schema, dict):
            return _ANYTHING if schema else _NOTHING
        if id(schema) not in self._known:
            enforced = {keyword: value for keyword, value in schema.items() if keyword in _ENFORCED}
            self._known[id(schema)] = schema, enforced  # for a reference that leads straight back here
            self._known[id(schema)] = schema, self._rewritten(enforced) or enforced
        return self._known[id(schema)][1]

    def _rewritten(self, schema: dict[str, Any]) -> dict[str, Any] | None:
        def without(keyword: str) -> dict[str, Any]:
            return {each: value for each, value in schema.items() if each != keyword}

        if "$ref" in schema:
            target = self._target(schema["$ref"])
            return None if target is None else self._all_of([without("$ref"), target])
        if "allOf" in schema:
            return self._all_of([without("allOf"), *schema["allOf"]])
        if "oneOf" in schema and "anyOf" not in schema and self._is_lenient:
            return self.of(without("oneOf") | {"anyOf": schema["oneOf"]})
        if "anyOf" in schema and len(schema) > 1:
            return {"anyOf": [{"allOf": [without("anyOf"), branch]} for branch in schema["anyOf"]]}
        if isinstance(schema.get("type"), list):
            return {"anyOf": [schema | {"type": each} for each in schema["type"]]}
        if "type" not in schema and "properties" in schema and not schema.keys() & {"enum", "const"}:
            return {"type": "object"} | schema
        return None

    def _all_of(self, members: list[Any]) -> dict[str, Any] | None:
        forms = [form for form in map(self.of, members) if form]
        if len(forms) <= 1:
            return forms[0] if forms else None
        for choice in filter(is_choice, forms):
            others = [form for form in forms if form is not choice]
            return {"anyOf": [{"allOf": [*others, branch]} for branch in choice["anyOf"]]}
        return _merged_objects(forms)

    def _target(self, reference: str) -> Any:
        found: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return found if reference == "#" or reference.startswith("#/") else None


def _merged_objects(forms: list[dict[str, Any]]) -> dict[str, Any] | None:
    """One object that fits them all. None unless that is only a matter of joining their keywords."""
    merged: dict[str, Any] = {"properties": {}, "required": []}
    for form in forms:
        if not form.keys() <= {"type", *_OBJECT_KEYWORDS}:
            return None
        for keyword, value in form.items():
            if keyword == "required":
                merged["required"] = [*merged["required"], *value]
            elif keyword == "properties":
                for name, member in value.items():
                    earlier = merged["properties"].get(name)
                    merged["properties"][name] = member if earlier is None else {"allOf": [earlier, member]}
            elif merged.setdefault(keyword, value) != value:
                return None
    # additionalProperties knows only the properties that stand beside it.
    closed = [form for form in forms if form.get("additionalProperties", True) is not True]
    if any(form.get("properties", {}).keys() != merged["properties"].keys() for form in closed):
        return None
    return merged
