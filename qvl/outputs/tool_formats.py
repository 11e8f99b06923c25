"""The two formats in which Qwen's models write a tool call between its tags, each with its grammar and its parser."""

import functools
import json
import operator
import re
from collections.abc import Mapping
from typing import Any

from qvl.errors import QvlError
from qvl.outputs.any_order import MAX_TRACKED, WHOLE_OBJECT_KEYWORDS, JsonRules, any_order, as_dict, referred
from qvl.outputs.tool_calls import ToolFormat, as_json, from_json

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPES.values(), "null"})
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates write these in earlier calls
# Schema keywords that restrict which strings are allowed.
_STRING_RESTRICTIONS = {"pattern", "format", "minLength", "maxLength", "enum", "const", "not"}
_MAX_BRANCHES = 256  # the most that are followed for one parameter, because references may be circular
_NAME = r"[^>\n]+"
_END = "</parameter>\n"
_PARAMETER = re.compile(rf"<parameter=({_NAME})>\n?")
# Matches the end of an unfinished value, from where its closing tag may have begun.
_START_OF_END = re.compile(rf"\n?({'|'.join(_END[:length] for length in range(len(_END)))})\Z")


class JsonToolFormat(ToolFormat):
    """A call written as JSON: `{"name": "move", "arguments": {"x": 1}}`."""

    @property
    def head(self) -> str:
        return f'{{"name": {as_json(self.name)}, "arguments": '

    def rules(self, label: str) -> list[str]:
        values = JsonRules(self.schema, label)
        return [f'{label}: {values.rule_for(self.schema if self.enforced else {"type": "object"})} "}}"', *values.rules]

    def read(self, text: str) -> tuple[str, str | None]:
        try:
            _, end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))
        except (ValueError, RecursionError):
            return text, None
        return text[:end], text[end + 1 :] if text.startswith("}", end) else None


class TaggedToolFormat(ToolFormat):
    """A call written in Qwen3.5's tags: `<function=move> <parameter=x> 1 </parameter> </function>`, each on a line.

    A string is written bare, without quotes, so only the schema distinguishes "1" from 1. Other values are JSON.
    """

    @property
    def head(self) -> str:
        return f"<function={self.name}>\n"

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        """The schema of each parameter that the tool's schema names, in any of its branches."""
        listed = [each.get("properties") for each in self._branches(self.schema)]
        return {name: schema for each in listed if isinstance(each, Mapping) for name, schema in each.items()}

    def _schema_of(self, name: str) -> Any:
        return self._parameters.get(name, self.schema.get("additionalProperties", {}))

    def rules(self, label: str) -> list[str]:
        """Return the Lark rules for a call, whose parameters may come in any order."""
        if not self.enforced:
            return TaggedToolFormat(self.name, {}).rules(label)
        required_names = self.schema.get("required", [])
        if len(required_names) > MAX_TRACKED:
            raise QvlError(f"it has more than {MAX_TRACKED} required parameters; group them in objects")
        if unsupported := sorted(WHOLE_OBJECT_KEYWORDS & self.schema.keys()):
            raise QvlError(
                f"this model writes each parameter by itself, which cannot follow {unsupported[0]}; leave it out"
            )
        spellings = {name: as_json(name) for name in (*self._parameters, *required_names)}
        if unwritable := [name for name in spellings if not re.fullmatch(_NAME, name)]:
            raise QvlError(f"this model cannot write a parameter named {unwritable[0]!r}; rename it")
        rules = [f"{label.upper()}_OTHER: /{_NAME}/" + (f" & ~({' | '.join(spellings.values())})" * bool(spellings))]
        if self.schema.get("additionalProperties", not spellings) is not False:
            spellings[""] = f"{label.upper()}_OTHER"
        values = JsonRules(self.schema, label)
        parameters = {}
        for number, (name, spelling) in enumerate(spellings.items()):
            if self._schema_of(name) is not False:
                rules.append(self._value_rule(f"{label}_{number}", self._schema_of(name), values))
                parameters[name] = f'"<parameter=" {spelling} ">" {label}_{number}'
        other = parameters.pop("", "")
        required = [rule for name, rule in parameters.items() if name in required_names]
        optional = [rule for name, rule in parameters.items() if name not in required_names]
        rules += any_order(f"{label}_parameters", required, optional, other, "")
        return [f'{label}: {label}_parameters "</function>"', *rules, *values.rules]

    def _value_rule(self, label: str, schema: Any, values: JsonRules) -> str:
        """Return the rule for one value, from the newline before it to the one after its closing tag."""
        end = as_json(f"\n{_END}")
        if words := self._literals(schema):
            return f'{label}: "\\n" ({" | ".join(map(as_json, words))}) {end}'
        if self._is_bare(schema):
            return f"{label}[lazy]: /(?s:.*)/ {as_json(_END)}"
        return f'{label}: "\\n" {values.rule_for(schema)} {end}'

    def _branches(self, schema: Any) -> list[dict[str, Any]]:
        """Return the alternatives that a schema allows, with references followed. The schema may be malformed."""
        pending = [as_dict(schema)]
        branches = []
        for _ in range(_MAX_BRANCHES):
            if not pending:
                break
            branch = pending.pop(0)
            if "$ref" in branch:
                pending.append(referred(self.schema, branch.pop("$ref")) | branch)
            elif parts := _as_list(branch.pop("allOf", None)):
                pending.append(functools.reduce(operator.or_, map(as_dict, parts), branch))
            elif alternatives := _as_list(branch.pop("anyOf", None) or branch.pop("oneOf", None)):
                pending += [branch | as_dict(each) for each in alternatives]
            else:
                branches.append(branch)
        return branches + [{}] * bool(pending)

    def _types(self, schema: Any) -> set[str]:
        """Return the names of the JSON types that a schema allows."""
        types: set[str] = set()
        for branch in self._branches(schema):
            stated = branch.get("type") or [*map(_type_of, _enum_values(branch))] or [*_ALL_TYPES]
            types.update(map(str, _as_list(stated) or [stated]))
        return types | ({"integer"} if "number" in types else set())

    def _literals(self, schema: Any) -> dict[str, Any]:
        """Return a map from spelling to value if the schema allows only a few plain values, or else an empty one."""
        values: list[Any] = []
        for branch in self._branches(schema):
            types = self._types(branch)
            if not _enum_values(branch) and not types <= {"boolean", "null"}:
                return {}
            values += _enum_values(branch) or [each for each in (True, False, None) if _type_of(each) in types]
        if any(isinstance(each, list | dict) or not re.fullmatch(r"[^<\n]+", str(each)) for each in values):
            return {}
        words = {spell(each): each for each in values if not isinstance(each, str) for spell in (as_json, str)}
        return words | {each: each for each in values if isinstance(each, str)}

    def _is_bare(self, schema: Any) -> bool:
        """Return whether a value is written as bare text, not as JSON.

        Bare text cannot be constrained, so a strict tool has everything but plain strings written as JSON.
        """
        types = self._types(schema)
        narrowed = any(_STRING_RESTRICTIONS & each.keys() for each in self._branches(schema))
        return "string" in types and not (self.strict and (narrowed or types - {"string", "null"}))

    def _value(self, schema: Any, text: str) -> str:
        """Convert the text of a parameter's value to JSON."""
        if text in (words := self._literals(schema)):
            return as_json(words[text])
        if self.enforced and not self._is_bare(schema):
            return text
        try:
            value = from_json(literal := _PYTHON_WORDS.get(text, text))
        except (ValueError, RecursionError):
            return as_json(text)
        return literal if _type_of(value) in self._types(schema) - {"string"} else as_json(text)

    def _start_of_value(self, schema: Any, text: str) -> str:
        """Return what `_value` will start with, given the start of a value's text."""
        words = self._literals(schema)
        if self.enforced and not self._is_bare(schema) and not words:
            return text
        types = self._types(schema)
        start = text.strip()
        may_be_no_string = (
            len(start) <= max(map(len, [*words, *_PYTHON_WORDS]))
            or {"[": "array", "{": "object"}.get(start[0]) in types
            or ("integer" in types and re.fullmatch(r"[-+.\deE]+", start))
        )
        return "" if may_be_no_string else as_json(text)[:-1]

    def read(self, text: str) -> tuple[str, str | None]:
        members = []
        at = 0
        while found := _PARAMETER.match(text, at):
            key, schema = as_json(found[1]), self._schema_of(found[1])
            if (end := text.find(_END, found.end())) < 0:
                tag = _START_OF_END.search(text, max(found.end(), len(text) - len(_END)))
                assert tag
                members.append(f"{key}: {self._start_of_value(schema, text[found.end() : tag.start()])}")
                break
            members.append(f"{key}: " + self._value(schema, text[found.end() : end].removesuffix("\n")))
            at = end + len(_END)
        arguments = "{" + ", ".join(members)
        if not text.startswith("</function>", at):
            return arguments, None
        return arguments + "}", text[at:].removeprefix("</function>")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _enum_values(schema: Mapping[str, Any]) -> list[Any]:
    """Return the values that a schema's `const` or `enum` lists."""
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")
