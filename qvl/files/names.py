"""The ways in which people write the name of a repository on the Hugging Face hub."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/"
_REPOSITORY = r"(?P<repository>\w[\w.-]*/[\w.-]+)"
_QUANT = r"(?::(?P<quant>[\w.-]*))?"
_PAGE = r"(?:/tree/main|/(?:blob|resolve)/main/(?P<file>[^?#]+))?/?(?:[?#].*)?"


class HubOnly(str):
    """A name given with -hf. It means the hub, even where a folder or another program's model has that name."""


class HubName(NamedTuple):
    repository: str
    quant: str | None = None
    file: str | None = None


def parse_hub_name(name: str) -> HubName | None:
    """From owner/repo[:quant], the same after hf.co/, or the address of a repository's page or file."""
    if found := re.fullmatch(_HOST + _REPOSITORY + _QUANT + _PAGE, name, re.IGNORECASE):
        file = found["file"] and unquote(found["file"])
    elif (found := re.fullmatch(_REPOSITORY + _QUANT, name)) and not name.endswith(".gguf"):
        file = None
    else:
        return None
    quant = found["quant"] or "latest"  # Ollama's tag for the default
    return HubName(found["repository"], None if quant.lower() == "latest" else quant, file)
