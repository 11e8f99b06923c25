"""Ollama's store: a JSON manifest for each name, which lists layers by digest, and a file in `blobs` for each layer."""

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
from qvl.files.plain import exists, read_text, user_path
from qvl.files.walking import contents, entries_at, is_file
from qvl.loading.stores.source import Source, Store

SERVICE_ROOT = Path("/usr/share/ollama/.ollama/models")  # the Linux service runs as a user of its own
HOST = "ollama.com"
_LAYER = "application/vnd.ollama.image."
_THINKING_RENDERERS = re.compile(r"qwen3(-vl-thinking|\.\d+)")
_SAMPLING = {
    "num_predict": "max_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty")},
}


def _roots() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # as Ollama trims it
    return [user_path(chosen)] if chosen else [user_path("~/.ollama/models"), SERVICE_ROOT]


def _short_name(name: str) -> str:
    """[host/][namespace/]model:tag, without the default host and namespace."""
    name = re.sub(r"(?i)^(https?://)?(registry\.ollama\.ai|ollama\.com)/", "", name)
    name = re.sub(r"(?i)^library/(?=[^/]*$)", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _manifests(root: Path) -> Iterator[tuple[str, Path]]:
    """Each name with its manifest. Ollama 0.40's come first, as they do there."""
    if not contents(root):
        return
    for folder in ("manifests-v2", "manifests"):
        for path in entries_at(root / folder, depth=4):
            if is_file(path) and not path.name.startswith("."):
                host, namespace, model, tag = path.parts[-4:]
                yield _short_name(f"{unquote(host)}/{namespace}/{model}:{tag}"), path


def _blob(root: Path, layer: dict[str, Any]) -> Path:
    if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", digest := layer["digest"]):
        raise ValueError(f"{digest!r:.80} is no digest")
    return root / "blobs" / digest.replace(":", "-")


def _layers(root: Path, manifest: dict[str, Any]) -> dict[str, list[Path]]:
    """The files of each kind of layer. Of a list of manifests, those of the first whose GGUF files are all there."""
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
    """`_read`'s arguments, by the name in lower case."""
    named: dict[str, tuple[Path, str, Path]] = {}
    for root in _roots():
        for name, manifest in _manifests(root):
            named.setdefault(name.lower(), (root, name, manifest))
    return named


def models() -> list[Source]:
    return [_read(*each) for each in _named().values()]


def find(name: str) -> Source | None:
    found = _named().get(_short_name(name).lower())
    return _read(*found) if found else None


def of_blob(path: Path) -> Source | None:
    """A blob with its projector. A system prompt and settings belong to a name, and several names may share a blob."""
    if path.name.startswith("sha256-"):
        root = path.absolute().parent.parent
        for source in (_read(root, name, manifest) for name, manifest in _manifests(root)):
            if source.model.name == path.name:
                return Source(path, source.projector, thinks=source.thinks)
    return None
