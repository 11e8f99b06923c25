"""Parsing the names and addresses of repositories on the Hugging Face hub."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/"
_REPOSITORY = r"(?P<repository>\w[\w.-]*/[\w.-]+)"
_QUANT = r"(?::(?P<quant>[\w.-]*))?"
_PAGE = r"(?:/tree/main|/(?:blob|resolve)/main/(?P<file>[^?#]+))?/?(?:\?(?P<query>[^#]*))?(?:#.*)?"


class HubOnly(str):
    """A name given with -hf. It means the hub, even where a folder or another program's model has that name."""


class HubName(NamedTuple):
    """A repository, with the quant or the file that selects one of its models, if either was given."""

    repository: str
    quant: str | None = None
    file: str | None = None


def parse_hub_name(name: str) -> HubName | None:
    """Parse owner/repo[:quant], with or without hf.co/, or the address of a repository's page or file.

    Anything else gives None. That includes folder/file.gguf, which is taken for a path.
    """
    if found := re.fullmatch(_HOST + _REPOSITORY + _QUANT + _PAGE, name, re.IGNORECASE):
        [shown, *_] = parse_qs(found["query"] or "").get("show_file_info", [""])  # the panel of one file
        file = unquote(found["file"] or "") or shown or None
    elif (found := re.fullmatch(_REPOSITORY + _QUANT, name)) and not name.endswith(".gguf"):
        file = None
    else:
        return None
    quant = found["quant"] or "latest"  # Ollama's tag for the default
    return HubName(found["repository"], None if quant.lower() == "latest" else quant, file)
