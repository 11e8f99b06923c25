"""Strips a PNG of the metadata that Pillow would refuse it for: over 1 MiB of text or colour profile in one chunk."""

import zlib

from PIL import PngImagePlugin

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# None of these changes a pixel that qvl reads, but for the orientation.
_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_WITH_ORIENTATION = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")  # the keywords of such text


def _is_needed(kind: bytes, content: bytes) -> bool:
    """Return whether a metadata chunk may hold the orientation, and is within Pillow's limit."""
    keyword, _, rest = content.partition(b"\0")
    if keyword not in _WITH_ORIENTATION:
        return False
    # zTXt: method, data. iTXt: whether it is compressed, method, language, NUL, translated keyword, NUL, data.
    if kind == b"zTXt" or (kind == b"iTXt" and rest.startswith(b"\1")):
        data = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
        try:
            return (
                len(zlib.decompressobj().decompress(data, PngImagePlugin.MAX_TEXT_CHUNK))
                < PngImagePlugin.MAX_TEXT_CHUNK
            )
        except zlib.error:
            return False
    return len(rest) < PngImagePlugin.MAX_TEXT_MEMORY // 4


def without_metadata(data: bytes) -> bytes:
    """Return a PNG without its unneeded metadata chunks. Any other file is returned as it is."""
    kept = []
    start = 0
    at = len(_SIGNATURE) if data.startswith(_SIGNATURE) else len(data)
    while at < len(data):  # a chunk is its content's length (4 bytes), its kind (4), its content, and a checksum (4)
        kind = data[at + 4 : at + 8]
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if kind == b"IEND" or not kind.isalpha():
            break
        if kind in _METADATA and not _is_needed(kind, data[at + 8 : end - 4]):
            kept.append(memoryview(data)[start:at])
            start = end
        at = end
    return b"".join([*kept, memoryview(data)[start:]]) if kept else data
