"""`qvl models`: list the models in every store on this machine."""

import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from qvl.cli.parser import Parser
from qvl.errors import QvlError, printable
from qvl.system.progress import readable_size

if TYPE_CHECKING:
    from qvl.loading.stores.source import Source

log = logging.getLogger("qvl")

DESCRIPTION = """List the models on this machine: qvl's own conversions, the Hugging Face cache, and the stores of
Ollama, LM Studio and llama.cpp. Each name works with -m."""


def build_parser() -> Parser:
    parser = Parser("qvl models", DESCRIPTION)
    parser.add_argument("--all", action="store_true", help="also list those that qvl cannot run, with the reason")
    parser.add_argument("--json", action="store_true", help="print them as a JSON array, with their files' paths")
    return parser


def _describe(source: "Source") -> dict[str, Any]:
    """Return a model's entry for --json, checking its headers to see whether qvl can run it."""
    from qvl.files.gguf import GgufFile
    from qvl.files.plain import exists
    from qvl.loading.pairing import check_runs, fitting_neighbours
    from qvl.models.normalize import normalized

    fault = source.fault
    has_vision = False
    if source.is_safetensors:
        has_vision = exists(source.model / "preprocessor_config.json") or exists(source.model / "processor_config.json")
    elif not fault:
        try:
            file = GgufFile(source.model)
            projector = check_runs(file, GgufFile(source.projector) if source.projector else None)
            has_vision = bool(projector) or len(fitting_neighbours(normalized(file))) == 1
        except QvlError as error:
            fault = str(error)
    return {
        "name": source.name,
        "bytes": source.size,
        "store": source.store,
        "format": "safetensors" if source.is_safetensors else "GGUF",
        "vision": has_vision,
        "path": str(source.model),
        "mmproj": str(source.projector) if source.projector else None,
        "fault": fault,
    }


def _print_table(models: Sequence[dict[str, Any]]) -> None:
    rows = [("NAME", "SIZE", "INPUT", "STORE")]
    for model in models:
        inputs = "-" if model["fault"] else "text, pictures" if model["vision"] else "text"
        store = model["store"] + " (safetensors)" * (model["format"] == "safetensors")
        fault = f"\n    cannot run: {model['fault']}" if model["fault"] else ""
        rows.append((printable(model["name"]), readable_size(model["bytes"]), inputs, store + fault))
    width = min(70, max(len(row[0]) for row in rows))
    for name, size, inputs, store in rows:
        print(f"{name:{width}}  {size:>11}  {inputs:14}  {store}")


def main(arguments: Sequence[str]) -> None:
    flags = build_parser().read(arguments)

    from qvl.loading.stores.listing import local_models

    found = [*map(_describe, local_models())]
    shown = [each for each in found if flags.all or not each["fault"]]
    if flags.json:
        print(json.dumps(shown))
    elif shown:
        _print_table(shown)
    else:
        log.info("this machine has no model that qvl runs; `qvl` alone says which to take")
    if hidden := len(found) - len(shown):
        log.info("left out, as models that qvl cannot run: %d; `qvl models --all` says why", hidden)
