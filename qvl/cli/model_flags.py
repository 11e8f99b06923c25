"""The flags of every command that runs a model, and loading the model that they name."""

import argparse
import logging
import re
from typing import TYPE_CHECKING, Any

from qvl.cli.llama_flags import TUNING, UNSUPPORTED, add_llama_flags
from qvl.cli.option_flags import add_option_flags
from qvl.cli.parser import Parser, comma_separated
from qvl.errors import QvlError
from qvl.files.names import HubOnly, parse_hub_name
from qvl.files.text import read_text
from qvl.options.fields import options_of
from qvl.options.loading import PRECISIONS, LoadOptions
from qvl.system.notices import note

if TYPE_CHECKING:
    from qvl.engine.engine import Engine

log = logging.getLogger("qvl")

# llama.cpp's other types for the KV cache, each with the nearest of qvl's.
_NEAREST_CACHE_TYPES = {"bf16": "f16"} | dict.fromkeys(("q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"), "q8_0")


class _Adapters(argparse.Action):
    """Collects LoRA adapters as (path, scale). llama.cpp has spelt a scaled one both `FILE:SCALE` and `FILE SCALE`."""

    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if not value:
            parser.error(f"{flag} is empty; give an adapter's file")
        if isinstance(value, str):
            flags.lora = [*flags.lora, *((name, 1.0) for name in comma_separated(value))]
            return
        separator = ":" if len(value) == 2 and ":" not in value[1] else ","
        for adapter in re.split(r"(?<=[\d.]),", separator.join(value)):  # split only at commas that may follow a scale
            name, _, scale = adapter.rpartition(":")
            try:
                flags.lora = [*flags.lora, (name, float(scale))]
            except ValueError:
                parser.error(f"{flag} takes FILE:SCALE, not {adapter!r}")


def _parse_spec_type(kinds: str) -> str:
    if not re.fullmatch(r"none|(draft|ngram)[\w,-]*", kinds):
        raise argparse.ArgumentTypeError(f"write none, or llama.cpp's names such as draft-simple, not {kinds!r}")
    return kinds


def add_hub_flags(group: Any) -> None:
    """Add the flags for downloading from Hugging Face to a parser or an argument group."""
    add_option_flags(group.add_argument, LoadOptions, "hub")


def add_model_flags(parser: Parser) -> None:
    """Add the flags that choose a model and say how to load it, including those for speculative decoding."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("-m", "--model", metavar="MODEL", help="a GGUF file, OWNER/REPO[:QUANT], or a name from `qvl models`")
    add("-mm", "--mmproj", metavar="FILE", help="its projector, for pictures (default: the one that fits beside it)")
    add("-hf", "-hfr", "--hf-repo", metavar="OWNER/REPO[:QUANT]", help="download both from Hugging Face")
    add("--no-mmproj", "--no-mmproj-auto", action="store_true", help="load no projector")
    add("--lora", action=_Adapters, default=[], metavar="FILE", help="a GGUF adapter; repeat it, or use commas")
    add("--lora-scaled", action=_Adapters, nargs="+", dest="lora", metavar="FILE:SCALE", help="an adapter with a scale")
    add_hub_flags(group)
    add_option_flags(add, LoadOptions, "model", precision={"choices": PRECISIONS, "default": "fast"})
    add("--chat-template-file", metavar="FILE", help="a chat template, from a file")
    add("--log-disable", action="store_true", help="write only warnings and errors to stderr")
    add = parser.add_argument_group("speculative decoding (it changes no answer)").add_argument
    add(
        "-md",
        "--model-draft",
        "--spec-draft-model",
        metavar="FILE",
        help="a small model, or an EAGLE-3 head, to draft tokens with",
    )
    add(
        "-hfd",
        "-hfrd",
        "--hf-repo-draft",
        "--spec-draft-hf",
        metavar="OWNER/REPO[:QUANT]",
        help="download the draft model",
    )
    add_option_flags(add, LoadOptions, "speculation")
    add(
        "--spec-type",
        type=_parse_spec_type,
        metavar="none",
        help="none switches it off; otherwise qvl chooses the drafters",
    )
    add_llama_flags(parser, TUNING, UNSUPPORTED)


def named_source(name: str | None, repository: str | None) -> str | None:
    """Return the model that -m or -hf names (-md or -hfd for a draft model). A repository comes back as `HubOnly`."""
    if name or not repository:
        return name
    if not parse_hub_name(repository):
        raise QvlError(
            f"-hf takes owner/repo or owner/repo:quant, not {repository}; a file in it is named with --hf-file"
        )
    return HubOnly(repository)


def load_model(flags: argparse.Namespace, unquantized: bool = False) -> "Engine":
    """Load the model that the flags name. See `LoadOptions` for `unquantized`."""
    from qvl.loading.loader import load_engine

    return load_engine(LoadOptions(**model_arguments(flags), unquantized=unquantized))


def model_arguments(flags: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `LoadOptions` that the flags give."""
    if flags.log_disable:
        log.setLevel(logging.WARNING)
    if bool(flags.model) == bool(flags.hf_repo) or (flags.hf_file and not parse_hub_name(flags.model or flags.hf_repo)):
        raise QvlError("give either a model with -m, or a repository with -hf; `qvl` alone says which to take")
    if flags.ignored:
        note(f"these flags have no effect here: {' '.join(dict.fromkeys(flags.ignored))}", logging.INFO)
    declared = {name: getattr(flags, name) for name, option in options_of(LoadOptions).items() if option.flags}
    for name in ("cache_type_k", "cache_type_v"):
        if nearest := _NEAREST_CACHE_TYPES.get(declared[name]):
            note(f"qvl has no KV cache in {declared[name]}, so it uses {nearest}", logging.INFO)
            declared[name] = nearest
    if flags.parallel == -1:  # llama-server's "auto"
        declared["parallel"] = None
    if flags.model_draft and flags.hf_repo_draft:
        raise QvlError("both -md and -hfd give a draft; leave one out")
    return declared | {
        "model": named_source(flags.model, flags.hf_repo),
        "draft": named_source(flags.model_draft, flags.hf_repo_draft),
        "draft_tokens": 0 if flags.spec_type == "none" else flags.draft_tokens,
        "mmproj": False if flags.no_mmproj else flags.mmproj,
        "chat_template": read_text(flags.chat_template_file) if flags.chat_template_file else flags.chat_template,
        "lora": flags.lora,
    }
