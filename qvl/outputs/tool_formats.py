"""The two forms in which Qwen's models write a call between its tags: each one's grammar, and reading it back."""

import functools
import json
import operator
import re
from collections.abc import Mapping
from typing import Any

from qvl.errors import QvlError
from qvl.outputs.constraints import json_rule
from qvl.outputs.tool_calls import ToolFormat, as_json

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPES.values(), "null"})
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as a template writes them in earlier calls
_NARROW_A_STRING = {"pattern", "format", "minLength", "maxLength", "enum", "const", "not"}
_BIND_PARAMETERS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "patternProperties"}
_BIND_PARAMETERS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "propertyNames"}
_MAX_BRANCHES = 256  # that are followed for one parameter: references may go round in circles
_NAME = r"[^>\n]+"
_END = "</parameter>\n"
_PARAMETER = re.compile(rf"<parameter=({_NAME})>\n?(.*?)\n?{_END}", re.DOTALL)


class JsonToolFormat(ToolFormat):
    """{"name": "move", "arguments": {"x": 1}}"""

    @property
    def head(self) -> str:
        return f'{{"name": {as_json(self.name)}, "arguments": '

    def rules(self, label: str) -> list[str]:
        schema = self.schema if self.enforced else {"type": "object"}
        return [f'{label}: {label}_arguments "}}"', f"{label}_arguments: {json_rule(schema)}"]

    def read(self, text: str) -> tuple[str, str] | None:
        try:
            _, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))
        except (ValueError, RecursionError):
            return None
        return (text[:end], text[end + 1 :]) if text[end:].startswith("}") else None


class TaggedToolFormat(ToolFormat):
    """Qwen3.5's: <function=move> <parameter=x> 1 </parameter> </function>, with a new line between each two.

    A string stands bare, so only the schema tells "1" from 1. Other values are JSON.
    """

    @property
    def head(self) -> str:
        return f"<function={self.name}>\n"

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        listed = [each.get("properties") for each in self._branches(self.schema)]
        return {name: schema for each in listed if isinstance(each, Mapping) for name, schema in each.items()}

    def _schema_of(self, name: str) -> Any:
        return self._parameters.get(name, self.schema.get("additionalProperties", {}))

    def rules(self, label: str) -> list[str]:
        """Required parameters come in the schema's order, and the others anywhere."""
        if not self.enforced:
            return TaggedToolFormat(self.name, {}).rules(label)
        needed = self.schema.get("required", [])
        if binding := sorted(_BIND_PARAMETERS & self.schema.keys()):
            raise QvlError(
                f"this model writes each parameter by itself, which cannot follow {binding[0]}; leave it out"
            )
        spellings = {name: as_json(name) for name in (*self._parameters, *needed)}
        if odd := [name for name in spellings if not re.fullmatch(_NAME, name)]:
            raise QvlError(f"this model cannot write a parameter named {odd[0]!r}; rename it")
        rules = [f"{label.upper()}_OTHER: /{_NAME}/" + (f" & ~({' | '.join(spellings.values())})" * bool(spellings))]
        if self.schema.get("additionalProperties", not spellings) is not False:
            spellings[""] = f"{label.upper()}_OTHER"
        parameters = {}
        for number, (name, spelling) in enumerate(spellings.items()):
            if self._schema_of(name) is not False:
                rules += self._value_rules(f"{label}_{number}", self._schema_of(name))
                parameters[name] = f'"<parameter=" {spelling} ">" {label}_{number}'
        required, optional = (
            [rule for name, rule in parameters.items() if (name in needed) == each] for each in (True, False)
        )
        between = f" {label}_optional* " if optional else " "
        rules += [f"{label}_optional: {' | '.join(optional)}"] if optional else []
        return [f"{label}:" + between.join(["", *required, '"</function>"']), *rules]

    def _value_rules(self, label: str, schema: Any) -> list[str]:
        """From the new line before a value to the one after its closing tag."""
        end = as_json(f"\n{_END}")
        if words := self._words(schema):
            return [f'{label}: "\\n" ({" | ".join(map(as_json, words))}) {end}']
        if self._is_bare(schema):
            return [f"{label}[lazy]: /(?s:.*)/ {as_json(_END)}"]
        return [f'{label}: "\\n" {label}_json {end}', f"{label}_json: {json_rule(self._rooted(schema))}"]

    def _branches(self, schema: Any) -> list[dict[str, Any]]:
        """The alternatives that it allows, with references followed. It may be malformed."""
        waiting = [_as_dict(schema)]
        branches = []
        for _ in range(_MAX_BRANCHES):
            if not waiting:
                break
            own = waiting.pop(0)
            if "$ref" in own:
                steps = str(own.pop("$ref")).split("/")[1:]
                waiting.append(
                    functools.reduce(lambda at, step: _as_dict(at.get(step)), steps, dict(self.schema)) | own
                )
            elif parts := _as_list(own.pop("allOf", None)):
                waiting.append(functools.reduce(operator.or_, map(_as_dict, parts), own))
            elif alternatives := _as_list(own.pop("anyOf", None) or own.pop("oneOf", None)):
                waiting += [own | _as_dict(each) for each in alternatives]
            else:
                branches.append(own)
        return branches + [{}] * bool(waiting)

    def _types(self, schema: Any) -> set[str]:
        types: set[str] = set()
        for branch in self._branches(schema):
            stated = branch.get("type") or [*map(_type_of, _listed(branch))] or [*_ALL_TYPES]
            types.update(map(str, _as_list(stated) or [stated]))
        return types | ({"integer"} if "number" in types else set())

    def _words(self, schema: Any) -> dict[str, Any]:
        """If it allows only a few plain values: each by its spellings."""
        values: list[Any] = []
        for branch in self._branches(schema):
            types = self._types(branch)
            if not _listed(branch) and not types <= {"boolean", "null"}:
                return {}
            values += _listed(branch) or [each for each in (True, False, None) if _type_of(each) in types]
        if any(isinstance(each, list | dict) or not re.fullmatch(r"[^<\n]+", str(each)) for each in values):
            return {}
        words = {spell(each): each for each in values if not isinstance(each, str) for spell in (as_json, str)}
        return words | {each: each for each in values if isinstance(each, str)}

    def _is_bare(self, schema: Any) -> bool:
        """Bare text cannot be held to anything, so a strict tool has all but plain strings written as JSON."""
        types = self._types(schema)
        narrowed = any(_NARROW_A_STRING & each.keys() for each in self._branches(schema))
        return "string" in types and not (self.strict and (narrowed or types - {"string", "null"}))

    def _rooted(self, schema: Any) -> Any:
        """As a schema of its own, in which references still lead into the tool's."""
        if '"$ref"' not in as_json(schema):
            return schema if isinstance(schema, Mapping) else {}
        moved = json.loads(as_json([schema, self.schema]).replace('"$ref": "#', '"$ref": "#/$defs/tool'))
        return moved[0] | {"$defs": {"tool": moved[1]}}

    def _value(self, schema: Any, text: str) -> str:
        """As JSON."""
        if text in (words := self._words(schema)):
            return as_json(words[text])
        if self.enforced and not self._is_bare(schema):
            return text
        try:
            value = json.loads(literal := _PYTHON_WORDS.get(text, text), parse_constant=_refuse)
        except (ValueError, RecursionError):
            return as_json(text)
        return literal if _type_of(value) in self._types(schema) - {"string"} else as_json(text)

    def read(self, text: str) -> tuple[str, str] | None:
        values = {}
        at = 0
        while found := _PARAMETER.match(text, at):
            values[found[1]] = self._value(self._schema_of(found[1]), found[2])
            at = found.end()
        if not text.startswith("</function>", at):
            return None
        arguments = ", ".join(f"{as_json(name)}: {value}" for name, value in values.items())
        return f"{{{arguments}}}", text[at:].removeprefix("</function>")


def _as_dict(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
