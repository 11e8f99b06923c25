"""Reading Ollama's store.

Each name has a JSON manifest, which lists layers by digest. Each layer is a file in `blobs`.
"""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from qvl.errors import QvlError
from qvl.files.plain import exists, user_path
from qvl.files.text import read_text
from qvl.files.walking import contents, entries_at, is_file
from qvl.loading.stores.source import Source, Store

SERVICE_ROOT = Path("/usr/share/ollama/.ollama/models")  # the Linux service runs as a user of its own
HOST = "ollama.com"
_LAYER = "application/vnd.ollama.image."
_THINKING_RENDERERS = re.compile(r"qwen3(-vl-thinking|\.\d+)")
# Ollama's names for its parameters, with qvl's.
_SAMPLING = {
    "num_predict": "max_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty")},
}


def _roots() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # Ollama trims spaces and quotes too
    return [user_path(chosen)] if chosen else [user_path("~/.ollama/models"), SERVICE_ROOT]


def _short_name(name: str) -> str:
    """Normalize a name to [host/][namespace/]model:tag, without the default host and namespace."""
    name = re.sub(r"(?i)^(https?://)?(registry\.ollama\.ai|ollama\.com)/", "", name)
    name = re.sub(r"(?i)^library/(?=[^/]*$)", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _manifests(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield each name with its manifest. Ollama 0.40's `manifests-v2` takes precedence, as it does in Ollama."""
    if not contents(root):
        return
    for folder in ("manifests-v2", "manifests"):
        for path in entries_at(root / folder, depth=4):
            if is_file(path) and not path.name.startswith("."):
                host, namespace, model, tag = path.parts[-4:]
                yield _short_name(f"{unquote(host)}/{namespace}/{model}:{tag}"), path


def _blob(root: Path, layer: dict[str, Any]) -> Path:
    """Return a layer's file. The digest is checked, so that a manifest cannot point outside `blobs`."""
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest := layer["digest"]):
        raise ValueError(f"{digest!r:.80} is no digest")
    return root / "blobs" / digest.replace(":", "-")


def _layers(root: Path, manifest: dict[str, Any]) -> dict[str, list[Path]]:
    """Return a manifest's files by kind of layer. From a list of manifests, use the first with all its GGUF files."""
    layers: dict[str, list[Path]] = defaultdict(list)
    for child in manifest.get("manifests") or ():
        with contextlib.suppress(QvlError):
            found = _layers(root, child if "layers" in child else json.loads(read_text(_blob(root, child))))
            if found["model"] and all(map(exists, found["model"] + found["projector"])):
                return found
    for layer in manifest.get("layers") or ():
        layers[layer["mediaType"].removeprefix(_LAYER)].append(_blob(root, layer))
    if (manifest.get("config") or {}).get("digest"):
        layers["config"].append(_blob(root, manifest["config"]))
    return layers


def _read(root: Path, name: str, manifest: Path) -> Source:
    """Return the model that a manifest describes. A broken one has a `fault`, so that a listing can go on."""

    def unusable(fault: str) -> Source:
        return Source(manifest, name=name, store=Store.OLLAMA, fault=fault)

    if contents(root / "blobs") is None:
        return unusable(f"cannot read {root / 'blobs'}, where Ollama keeps {name}; check its permissions")
    try:
        layers = _layers(root, json.loads(read_text(manifest)))
        if not layers["model"]:
            return unusable(
                f"Ollama holds no GGUF file of {name}: it is a safetensors or a cloud model; use another tag"
            )
        for blob in layers["model"] + layers["projector"] + layers["adapter"]:
            if not exists(blob):
                return unusable(f"Ollama's store lacks {blob}, a file of {name}; run `ollama pull {name}`")

        def text(kind: str) -> str:
            return read_text(layers[kind][-1]) if layers[kind] else ""

        parameters = json.loads(text("params") or "{}") or {}
        messages = [{"role": "system", "content": system}] if (system := text("system")) else []
        messages += [
            {"role": each["role"], "content": each["content"]} for each in json.loads(text("messages") or "[]")
        ]
        return Source(
            layers["model"][0],
            next(iter(layers["projector"]), None),
            name,
            Store.OLLAMA,
            adapters=layers["adapter"],
            sampling={ours: parameters[theirs] for theirs, ours in _SAMPLING.items() if theirs in parameters},
            messages=messages,
            thinks=bool(_THINKING_RENDERERS.fullmatch(json.loads(text("config") or "{}").get("renderer", ""))),
            go_template=text("template"),
        )
    except (QvlError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return unusable(f"cannot follow Ollama's manifest {manifest} ({error}); run `ollama pull {name}`")


def _named() -> dict[str, tuple[Path, str, Path]]:
    """Map each name, in lower case, to the arguments of `_read`."""
    named: dict[str, tuple[Path, str, Path]] = {}
    for root in _roots():
        for name, manifest in _manifests(root):
            named.setdefault(name.lower(), (root, name, manifest))
    return named


def models() -> list[Source]:
    """Return every model in Ollama's stores, including those that cannot run."""
    return [_read(*each) for each in _named().values()]


def find(name: str) -> Source | None:
    """Find a model by any spelling that Ollama accepts. The default tag is `latest`."""
    found = _named().get(_short_name(name).lower())
    return _read(*found) if found else None


def of_blob(path: Path) -> Source | None:
    """Pair a path in `blobs` with its projector, or return None if no manifest has it as its model.

    The system prompt and parameters are left out: they belong to a name, and several names may share a blob.
    """
    if path.name.startswith("sha256-"):
        root = path.absolute().parent.parent
        for source in (_read(root, name, manifest) for name, manifest in _manifests(root)):
            if source.model.name == path.name:
                return Source(path, source.projector, thinks=source.thinks)
    return None
