"""The cache of converted Hugging Face repositories. Each is converted once and kept in the user's cache folder."""

import contextlib
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from qvl.convert import VERSION, convert, download_checkpoint
from qvl.convert.card import CARD_PREFIXES
from qvl.convert.mixes import mix_named
from qvl.convert.quantize import Output
from qvl.convert.writer import write_header
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.hub import Repository
from qvl.files.plain import replacing
from qvl.files.stamps import file_digest, size_and_time
from qvl_kernels import cache_folder

log = logging.getLogger("qvl")

# The manifest is written last, so it marks a conversion as complete. It lists the model first, in the form
# {file name: {"stamp": [size, modification time], "sha256": ...}}.
MANIFEST = "manifest.json"


def _intact_files(folder: Path) -> list[Path]:
    """Return a conversion's files, or an empty list if any is missing or differs from the manifest.

    A file is hashed only if its size or modification time has changed.
    """
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if all(
            size_and_time((folder / name).stat()) == entry["stamp"] or file_digest(folder / name) == entry["sha256"]
            for name, entry in manifest.items()
        ):
            return [folder / name for name in manifest]
    except (QvlError, OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return []


def is_of_conversion(path: Path) -> bool:
    """Return whether qvl wrote this file in a conversion's folder. Users put files of their own beside a model."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path.name in json.loads(path.with_name(MANIFEST).read_bytes()):
            return True
    return path.name in (MANIFEST, "lock") or path.match(".*.part")


def conversions_of(repository: str) -> Path:
    """Return the folder of a repository's conversions, which has a subfolder for each revision and type."""
    return cache_folder() / "converted" / repository.replace("/", "--")


def model_digest(path: Path) -> str:
    """Return the SHA-256 of a model's file. That of a cached conversion is as if it had no keys from its model card.

    A card changes no answer, and a batch must resume whether or not the conversion that it began with had one.
    """
    if not path.is_relative_to(conversions_of("")):
        return file_digest(path)
    file = GgufFile(path)
    plan = Output.copy_of(file, path).plan
    plan.metadata = {key: value for key, value in plan.metadata.items() if not key.startswith(CARD_PREFIXES)}
    with tempfile.TemporaryDirectory() as folder, path.open("rb") as data:
        write_header(header := Path(folder, "header"), plan)
        data.seek(file.data_start)
        return hashlib.file_digest(data, lambda: hashlib.sha256(header.read_bytes())).hexdigest()


class Conversion(NamedTuple):
    """One cached conversion of a repository."""

    repository: str
    revision: str
    version: int  # the converter's `VERSION` when it wrote the files
    outtype: str
    files: list[Path]  # the model, then any projector


def conversions() -> Iterator[Conversion]:
    """Yield the cached conversions whose files are complete and undamaged."""
    for folder in sorted(conversions_of("").glob("*/*")):
        if (found := re.fullmatch(r"(\w+)-v(\d+)-(\w+)", folder.name)) and (files := _intact_files(folder)):
            yield Conversion(folder.parent.name.replace("--", "/", 1), found[1], int(found[2]), found[3], files)


def converted(repository: Repository, outtype: str) -> tuple[Path, Path | None]:
    """Return the paths of a repository's model and mmproj, converting its checkpoint if they are not cached."""
    try:
        outtype = outtype if outtype == "auto" else mix_named(outtype).name.lower()
    except QvlError as error:
        raise QvlError(f"{repository.name} has no GGUF files, and {error}") from None
    folder = conversions_of(repository.name) / f"{repository.revision}-v{VERSION}-{outtype}"
    files = _intact_files(folder)
    if not files:
        source = download_checkpoint(repository)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / "lock"):
                # Another process may have converted it while this one waited for the lock.
                files = _intact_files(folder) or _convert_into(folder, source, repository.name, outtype)
        except OSError as error:
            raise QvlError(f"cannot write to {folder}: {error.strerror}; set QVL_CACHE to another folder") from None
    return files[0], files[1] if len(files) > 1 else None


def _convert_into(folder: Path, source: Path, name: str, outtype: str) -> list[Path]:
    again = " again, since the cached copy is damaged" if (folder / MANIFEST).exists() else " once"
    log.warning("converting %s to GGUF%s; it is kept in %s", name, again, folder)
    for leftover in folder.glob(".*.part"):  # temporary files from a run that was killed
        leftover.unlink()
    files = convert(source, name, folder, outtype)
    entries = {path.name: {"stamp": size_and_time(path.stat()), "sha256": file_digest(path)} for path in files}
    with replacing(folder / MANIFEST) as manifest:
        manifest.write_text(json.dumps(entries))
    return files
