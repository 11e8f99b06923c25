"""Grammars that take a tool's arguments in any order.

llguidance's grammar for a JSON schema keeps the schema's order, so an optional property that a model writes late would
be banned, and lost. Here objects, and the arrays and alternatives that hold them, are written as Lark rules instead.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from qvl.outputs.constraints import WHITESPACE, json_rule
from qvl.outputs.tool_calls import as_json

MAX_TRACKED = 64  # a parametric rule has this many bits, in which it notes the members that have been written
# Schema keywords that constrain an object as a whole, which a grammar of separate members cannot enforce.
WHOLE_OBJECT_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "patternProperties"}
WHOLE_OBJECT_KEYWORDS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "propertyNames"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions", "$comment"}
_ANNOTATIONS |= {"$schema", "nullable", "discriminator"}  # OpenAPI's two mean nothing in JSON Schema
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
# A key in which no character is escaped that need not be, so that it cannot be a listed key in another spelling.
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/'


def any_order(label: str, required: Sequence[str], optional: Sequence[str], other: str, separator: str) -> list[str]:
    """Return the rule `label`, for members in any order: each `required` one, any `optional` ones, and any `other`s.

    At most `MAX_TRACKED` may be required. Optional members beyond that number may be repeated.
    """
    members = [*required, *optional]
    tracked = members[:MAX_TRACKED]
    untracked = [*members[MAX_TRACKED:], *filter(None, [other])]
    if not tracked:  # a parametric rule must use its parameter
        return [f"{label}: ({other} ({separator} {other})*)?" if other else f'{label}: ""']
    choices = [f"{each} {label}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
    choices += [f"{each} {label}_rest::_" for each in untracked]
    if_whole = f"%if is_ones([0:{len(required)}])" if required else ""
    if_any_left = "" if untracked else f"%if not(is_ones([0:{len(tracked)}]))"
    return [
        f"{label}: {label}_member::0x0" + ' | ""' * (not required),
        f"{label}_member::_: {' | '.join(choices)}",
        f'{label}_rest::_: "" {if_whole} | {separator} {label}_member::_ {if_any_left}',
    ]


class JsonRules:
    """Writes the Lark rules for JSON values within one tool's schema, which llguidance must already have accepted."""

    def __init__(self, root: Mapping[str, Any], label: str) -> None:
        self._root = root
        self._label = label
        self._space = f"{label.upper()}_SPACE?"
        self._names: dict[str, str] = {}  # of the rules so far, by their schemas. This also ends circular references.
        self.rules = [f"{label.upper()}_SPACE: /{WHITESPACE}/"]

    def rule_for(self, schema: Any) -> str:
        """Return the name of the rule for a value, which is added to `rules`."""
        schema = {key: value for key, value in as_dict(schema).items() if key not in _ANNOTATIONS}
        if (text := as_json(schema)) not in self._names:
            name = self._names[text] = f"{self._label}_json_{len(self._names)}"
            self.rules.append(f"{name}: {self._right_side(name, schema)}")
        return self._names[text]

    def _right_side(self, name: str, schema: dict[str, Any]) -> str:
        if '"properties"' not in (text := as_json(schema)) and '"$ref"' not in text:
            return json_rule(schema)
        if alternatives := self._alternatives(schema):
            return " | ".join(map(self.rule_for, alternatives))
        if isinstance(schema.get("type"), list) and not WHOLE_OBJECT_KEYWORDS & schema.keys():
            return " | ".join(self.rule_for(schema | {"type": each}) for each in schema["type"])
        is_tuple = isinstance(schema.get("items"), list) or schema.get("maxItems") == 0
        if schema.get("type") == "array" and schema.keys() <= _ARRAY_KEYWORDS and not is_tuple:
            return self._array(schema)
        is_object = schema.get("type") == "object" or ("type" not in schema and "properties" in schema)
        is_plain = not WHOLE_OBJECT_KEYWORDS & schema.keys() and not _allows_nothing(schema | {"type": "object"})
        if is_object and is_plain and len(schema.get("required", ())) <= MAX_TRACKED:
            return self._object(name, schema)
        return json_rule(self._standalone(schema))

    def _alternatives(self, schema: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the schemas that a reference or a choice stands for, if the keywords beside it can go into each.

        llguidance accepts `oneOf` only where its branches exclude each other, and it is then `anyOf`.
        """
        keyword = next((each for each in ("$ref", "anyOf", "oneOf", "allOf") if each in schema), "")
        branches = [referred(self._root, schema["$ref"])] if keyword == "$ref" else schema.get(keyword, [])
        beside = {key: value for key, value in schema.items() if key != keyword}
        if beside.keys() - {"type"} or (keyword == "allOf" and branches[1:]):
            return []
        fits = (each and isinstance(each, dict) and beside | each == each | beside for each in branches)
        return [each | beside for each in branches] if all(fits) else []

    def _array(self, schema: dict[str, Any]) -> str:
        item, space = self.rule_for(schema.get("items")), self._space
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f'({space} "," {space} {item}){count}'
        return f'"[" {space} ({item} {more} {space}){"?" * (not fewest)} "]"'

    def _object(self, name: str, schema: dict[str, Any]) -> str:
        space = self._space
        extra = schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()), extra)
        listed = required | schema.get("properties", {})

        def member(key: str, value: Any) -> str:
            return f'{key} {space} ":" {space} {self.rule_for(value)}'

        keys = {key: as_json(as_json(key)) for key in listed}
        members = {key: member(keys[key], value) for key, value in listed.items() if not _allows_nothing(value)}
        other = ""
        if extra is not False:
            self.rules.append(f"{name.upper()}_KEY: {_KEY}" + f" & ~({' | '.join(keys.values())})" * bool(keys))
            other = member(f"{name.upper()}_KEY", extra)
        needed = [members.pop(key) for key in required]
        self.rules += any_order(f"{name}_members", needed, [*members.values()], other, f'{space} "," {space}')
        return f'"{{" {space} {name}_members {space} "}}"'

    def _standalone(self, schema: dict[str, Any]) -> Any:
        """Return a value's schema as a root schema, whose references still lead into the tool's schema."""
        if '"$ref"' not in as_json(schema):
            return schema
        moved = json.loads(as_json([schema, self._root]).replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return moved[0] | {"$defs": {"tool": moved[1]}}


def _allows_nothing(schema: Any) -> bool:
    """Return whether no value fits, as with an empty list of choices. An optional property is then left out."""
    if not isinstance(schema, dict):
        return schema is False
    properties, extra = as_dict(schema.get("properties")), schema.get("additionalProperties")
    required = schema.get("required", ()) if schema.get("type") == "object" else ()
    is_lacking = "patternProperties" not in schema and any(
        _allows_nothing(properties.get(each, extra)) for each in required
    )
    return is_lacking or schema.get("enum") == []


def referred(root: Mapping[str, Any], reference: Any) -> dict[str, Any]:
    """Return the part of a schema that a `$ref` names, or an empty one. The schema may be malformed."""

    def child(parent: Any, step: str) -> Any:
        return ({str(at): each for at, each in enumerate(parent)} if isinstance(parent, list) else as_dict(parent)).get(
            step
        )

    return as_dict(functools.reduce(child, str(reference).split("/")[1:], root))


def as_dict(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}
