"""The work behind `Model.ocr`: it turns the caller's inputs into files that a batch can read."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qvl.engine.engine import Engine
from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.inputs.wording import Wording
from qvl.media.pages import Pages, page_ranges
from qvl.media.sources import open_picture
from qvl.ocr.extra import check_installed
from qvl.options.loading import PathName

if TYPE_CHECKING:
    from qvl.ocr.pages import Document


def _as_path(source: Any, temporary: Path) -> str:
    """Return an input's path. One that is in memory is saved at `temporary`."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:")):
        return os.fspath(source)
    if isinstance(source, bytes | bytearray | memoryview):
        temporary.write_bytes(source)
    else:
        open_picture(source).pixels().save(temporary, "PNG", compress_level=1)
    return str(temporary)


def read_documents(
    engine: Engine,
    inputs: Sequence[Any],
    output: PathName | None,
    formats: str | Sequence[str],
    prompt: str | None,
    pages: Pages,
    options: dict[str, Any],
    **choices: Any,
) -> "list[Document]":
    """Read the inputs. Without an `output`, the results go to a temporary folder, and no document is written."""
    check_installed()
    from qvl.ocr.run import Ocr, checked_formats

    formats = checked_formats(formats)
    if output is None and formats != ["md"]:
        raise QvlError("formats are files to write; give the folder for them as output")
    if not isinstance(prompt, str | None):
        raise QvlError(f"prompt is a {type(prompt).__name__}; give a string, or None for the preset's")
    ranges = pages if pages is None else ",".join(f"{r.start}-{min(r.stop - 1, 10**9 - 1)}" for r in page_ranges(pages))
    with tempfile.TemporaryDirectory() as scratch:
        # What is in memory is saved under a name with a suffix, so that it is not taken for a manifest.
        names = {str(Path(scratch, f"input {number}.bin")): f"input {number}" for number in range(1, len(inputs) + 1)}
        paths = [_as_path(each, Path(temporary)) for each, temporary in zip(inputs, names, strict=True)]
        if output is not None and names.keys() & paths:
            raise QvlError("an input that is in memory has no name for its files; save it, or leave out output")
        folder = Path(scratch, "out") if output is None else user_path(output)
        ocr = Ocr(paths, folder, () if output is None else formats, Wording(prompt), options, ranges, **choices)
        try:
            with ocr.read(engine) as (_, documents):
                return [replace(each, source=names.get(str(Path(each.source)), each.source)) for each in documents]
        except OSError as error:
            raise QvlError(f"cannot write in {folder}: {error.strerror}; give another folder") from None
