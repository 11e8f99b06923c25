"""Makes command-line flags from the options that `Settings` and `LoadOptions` declare."""

from collections.abc import Callable, Mapping
from typing import Any

from qvl.options.fields import options_of


def add_option_flags(
    add_argument: Callable[..., object], declaring_class: type, group: str, **overrides: Mapping[str, Any]
) -> None:
    """Add the flags of one group of options. `overrides` gives more of argparse's keywords, by the option's name.

    A number that is not given is None, so that the model's own default holds.
    """
    for name, option in options_of(declaring_class).items():
        if option.group != group:
            continue
        keywords: dict[str, Any] = {"dest": name, "help": option.help}
        if option.kind is bool:
            keywords["action"] = "store_false" if option.flags[0].startswith("--no-") else "store_true"
            keywords["default"] = option.default
        elif option.kind in (int, float):
            keywords["type"] = option.kind
            if option.default is not None and option.default >= 0:
                keywords["help"] += f" (default: {option.default:g})"
        if option.metavar:
            keywords["metavar"] = option.metavar
        add_argument(*option.flags, **{**keywords, **overrides.get(name, {})})
