"""A checkpoint's licence and base models, from its model card, as llama.cpp's `general.*` keys."""

from typing import Any

from qvl.convert.checkpoint import Checkpoint
from qvl.files.names import parse_hub_name
from qvl.system.notices import warn

CARD_FILE = "README.md"
CARD_PREFIXES = ("general.license", "general.base_model.")
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}


def _listed(value: Any) -> list[str]:
    """Return a card's field as a list of texts. It may be missing, one value or several."""
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def card_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys for what the card's front matter states."""
    from huggingface_hub import metadata_load

    path = checkpoint.folder / CARD_FILE
    try:
        card = (metadata_load(path) if path.is_file() else None) or {}
    except Exception:  # YAML's parser has errors of its own
        warn(f"the front matter of {path} cannot be read, so the files state no licence or base model")
        card = {}
    keys: dict[str, Any] = {key: ",".join(_listed(card.get(field))) for field, key in _LICENCE_KEYS.items()}
    # A local folder in place of a base model, which trainers leave there, is not passed on.
    bases = [name.repository for name in map(parse_hub_name, _listed(card.get("base_model"))) if name]
    keys["base_model.count"] = len(bases)
    for number, repository in enumerate(bases):
        organization, name = repository.split("/")
        values = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{repository}"}
        keys |= {f"base_model.{number}.{key}": value for key, value in values.items()}
    return {f"general.{key}": value for key, value in keys.items() if value}
