"""Writes a schema as Lark rules in which an object's properties need not come in the order that it lists them.

In llguidance's own rules they must. A model that writes a later property first then cannot go back for an optional one.
So objects, and what leads to them, are written here, and every other value is left to llguidance.
"""

import json
from typing import Any

from npu_forward.runtime.generation.schemas.forms import Forms, is_choice, is_plain_array, is_plain_object

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}  # which may bring further properties
# White space is bounded, or a model that would rather not go on could fill its whole answer with it.
_SPACE = r" |\n[ \t]{0,24}"
_ANY_KEY = r'/"[^"\\\x00-\x1f]*"/'
_CONTENT_STYLE = {"whitespace_pattern": _SPACE}
_ARGUMENTS_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _parts(form: dict[str, Any]) -> list[Any]:
    """The schemas within one that `RuleWriter` can take apart. Any other has none."""
    if is_plain_object(form):
        return [*form.get("properties", {}).values(), form.get("additionalProperties", False)]
    if is_plain_array(form):
        return [form["items"]] if isinstance(form["items"], dict) else []
    return form["anyOf"] if is_choice(form) else []


def _quoted(name: str) -> str:
    """A Lark literal that matches the name as a JSON string."""
    return json.dumps(json.dumps(name, ensure_ascii=False))


class RuleWriter:
    def __init__(self, name: str, for_arguments: bool, is_lenient: bool) -> None:
        """Arguments come in any order. Content keeps that of its required properties, which guides the model."""
        self._name, self._for_arguments = name, for_arguments
        self._style = (_ARGUMENTS_STYLE if for_arguments else _CONTENT_STYLE) | {"lenient": is_lenient}
        self._gap = "" if for_arguments else f"/{_SPACE}/?"
        self._comma = '", "' if for_arguments else f'{self._gap} "," {self._gap}'
        self._colon = '": "' if for_arguments else f'{self._gap} ":" {self._gap}'
        self._is_lenient = is_lenient
        self._begin({})

    def in_listed_order(self, schema: dict[str, Any]) -> str:
        if self._for_arguments and schema.get("properties") is not None and not schema.keys() & _COMBINING:
            schema = {"additionalProperties": False} | schema  # no function wants arguments that it has not named
        return f"{self._name}: %json {json.dumps(schema | {'x-guidance': self._style})}"

    def in_any_order(self, schema: dict[str, Any]) -> str:
        self._begin(schema)
        if not self._has_free_order(schema, set()):
            return self.in_listed_order(schema)
        start = self._rule_for(schema)
        return "\n".join([f"{self._name}: {start}", *(f"{head}: {body}" for head, body in self._rules.items())])

    def _begin(self, root: dict[str, Any]) -> None:
        self._root, self._forms = root, Forms(root, self._is_lenient)
        self._rules: dict[str, str] = {}
        self._written: dict[int, str] = {}  # the rule of each part of the root, by the identity of its form

    def _has_free_order(self, schema: Any, seen: set[int]) -> bool:
        """Whether it holds an object that llguidance's rules would be too strict for."""
        form = self._forms.of(schema)
        if id(form) in seen:
            return False
        seen.add(id(form))
        if is_plain_object(form) and len(properties := form.get("properties", {})) > 1:
            has_optional = bool(properties.keys() - form.get("required", []))
            if has_optional or self._for_arguments:
                return True
        return any(self._has_free_order(part, seen) for part in _parts(form))

    def _rule_for(self, schema: Any) -> str:
        form = self._forms.of(schema)
        if id(form) not in self._written:
            name = self._written[id(form)] = f"{self._name}_{len(self._written)}"
            self._rules[name] = self._body(name, schema)
        return self._written[id(form)]

    def _body(self, name: str, schema: Any) -> str:
        form = self._forms.of(schema)
        if not self._has_free_order(schema, set()):
            return self._left_to_llguidance(form)
        if is_plain_object(form):
            return self._object(name, form)
        if is_plain_array(form):
            return self._array(form)
        return " | ".join(map(self._rule_for, form["anyOf"]))

    def _left_to_llguidance(self, schema: Any) -> str:
        text = json.dumps({"allOf": [schema]})
        if '"$ref": "#' in text:  # it is a root of its own now, so it takes a copy of the one that it refers to
            with_root = json.dumps({"allOf": [schema], "$defs": {"root": self._root}})
            text = with_root.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return f"%json {json.dumps(json.loads(text) | {'x-guidance': self._style})}"

    def _array(self, schema: dict[str, Any]) -> str:
        item, least, most = self._rule_for(schema["items"]), schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({self._comma} {item}){repeats}"
        body = f'"[" {self._gap} {items} {self._gap} "]"'
        return body if least else f'{body} | "[]"'

    def _object(self, name: str, schema: dict[str, Any]) -> str:
        """Two rules pass on the bits of the properties so far: one writes a property, and one ends or goes on."""
        member, rest = f"{name}_member", f"{name}_rest"
        properties, required = schema.get("properties", {}), schema.get("required", [])
        members, last_required, is_complete = [], None, "true"
        for bit, (key, value) in enumerate(properties.items()):
            is_allowed = f"bit_clear({bit})"
            if key in required:
                if last_required is not None and not self._for_arguments:
                    is_allowed = f"and({is_allowed}, bit_set({last_required}))"
                last_required, is_complete = bit, f"and({is_complete}, bit_set({bit}))"
            if value is not False:
                written = f"{_quoted(key)} {self._colon} {self._rule_for(value)}"
                members.append(f"{written} {rest}::set_bit({bit}) %if {is_allowed}")
        least, most = schema.get("minProperties", 0), min(schema.get("maxProperties", len(properties)), len(properties))
        is_complete = f"and({is_complete}, bit_count_ge(_, {least}))"
        has_more = f"bit_count_lt(_, {most})"
        if (others := schema.get("additionalProperties", False)) is not False:
            other_key, listed = f"{name}_key".upper(), " | ".join(map(_quoted, properties))
            self._rules[other_key] = f"{_ANY_KEY} & ~({listed})" if listed else _ANY_KEY
            members.append(f"{other_key} {self._colon} {self._rule_for(others)} {rest}::_")
            has_more = "true"
        self._rules[f"{member}::_"] = "\n  | ".join(members)
        self._rules[f"{rest}::_"] = f'{self._gap} "}}" %if {is_complete}\n  | {self._comma} {member}::_ %if {has_more}'
        body = f'"{{" {self._gap} {member}::0'
        return body if required or least else f'{body} | "{{}}"'
