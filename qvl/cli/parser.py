"""An argument parser that reads flags the way llama.cpp's tools do."""

import argparse
import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from qvl.files.plain import exists, in_natural_order, user_path
from qvl.system.notices import warn

_TRUE = ("1", "on", "true", "enabled")


def _expand_glob(name: str) -> list[str]:
    """Expand `*` and `?` in a file name, since Windows' shells leave that to the program.

    A pattern that matches nothing is returned as it is, and fails later as a missing file.
    """
    if not re.search(r"[*?]", name) or exists(name):
        return [name]
    pattern = str(user_path(name)).replace("[", "[[]")
    return sorted(glob.glob(pattern), key=in_natural_order) or [name]  # noqa: PTH207


def comma_separated(value: str) -> list[str]:
    """Split a list of files at its commas, and expand glob patterns.

    A comma does not split a `data:` URL or the name of a file that exists.
    """
    names = []
    parts = [value] if value.startswith("data:") else value.split(",")
    while parts:
        count = next((count for count in range(len(parts), 1, -1) if exists(",".join(parts[:count]))), 1)
        names.append(",".join(parts[:count]))
        del parts[:count]
    return [match for name in names if name for match in _expand_glob(name)]


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` with llama.cpp's conventions, no abbreviated flags, and one-line errors."""

    def __init__(self, name: str, description: str, usage: str | None = None, epilog: str | None = None) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(name, usage, description, epilog, formatter_class=layout, allow_abbrev=False)

    def read(self, arguments: Sequence[str], variables: Mapping[str, str] | None = None) -> argparse.Namespace:
        """Parse the arguments as llama.cpp does.

        Long flags accept `_` for `-`. Whatever follows a flag that needs a value is that value, even if it starts with
        a dash. `variables` names, by flag, the environment variable that stands in for it if it is not given.
        """
        joined = []
        rest = iter(arguments)
        for argument in rest:
            flag, equals, value = argument.partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            action = self._option_string_actions.get(flag)
            if action is None:
                if re.match(r"-[^\d.]", flag):  # argparse would take `-ngx 1` for `-n gx`
                    self.error(f"unknown flag {flag}")
                joined.append(argument)
            elif not equals and action.nargs is None and (following := next(rest, None)) is not None:
                joined.append(f"{flag}={following}")
            else:
                joined.append(flag + equals + value)
        self._warn_of_repeats(joined)
        joined = [*self._from_environment(variables or {}, joined), *joined]
        # Flags may come in the middle of a list of positional arguments.
        has_list = any(each.nargs == "*" for each in self._get_positional_actions())
        return self.parse_intermixed_args(joined) if has_list else self.parse_args(joined)

    def _action_of(self, argument: str) -> argparse.Action | None:
        return self._option_string_actions.get(argument.partition("=")[0])

    def _warn_of_repeats(self, arguments: Sequence[str]) -> None:
        """Warn of each value that a later one replaces. As in llama.cpp, the last holds."""
        earlier: dict[argparse.Action, str] = {}
        for argument in arguments:
            action = self._action_of(argument)
            if isinstance(action, argparse._StoreAction) and action.nargs is None:  # noqa: SLF001
                flag, _, value = argument.partition("=")
                if earlier.get(action, value) != value:
                    warn(f"{flag} takes one value and is given several, so only the last is used")
                earlier[action] = value

    def _from_environment(self, variables: Mapping[str, str], arguments: Sequence[str]) -> list[str]:
        """Return the flags that environment variables set. A switch that is set to false becomes its `--no-` form."""
        given = {action.dest for action in map(self._action_of, arguments) if action} - {"ignored"}
        names_model = any(os.environ.get(variables.get(each, "")) for each in ("--model", "--hf-repo"))
        if names_model and given & {"model", "hf_repo"}:  # either replaces that model, and what belongs to it
            given |= {"model", "hf_repo", "hf_file", "mmproj"}
        flags = []
        for flag, variable in variables.items():
            is_negated = variable.replace("_ARG_", "_ARG_NO_") in os.environ.keys() - {variable}
            value = "false" if is_negated else os.environ.get(variable)
            opposite = flag.replace("--", "--no-", 1)
            action = self._action_of(flag) or self._action_of(opposite)
            if not (value and action) or action.dest in given:
                continue
            if action.nargs != 0:
                flags += [f"{flag}={os.environ[variable]}"] if os.environ.get(variable) else []
            elif self._action_of(switch := flag if value.lower() in _TRUE else opposite):
                flags.append(switch)
        return flags

    def _get_values(self, action: argparse.Action, texts: list[str]) -> Any:
        if action.option_strings and texts == ["--"]:  # before Python 3.13 argparse drops this value
            return self._get_value(action, "--")
        return super()._get_values(action, texts)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"qvl: error: {message}; see `{self.prog} --help`\n")
