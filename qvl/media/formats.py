"""Detects a file's format from its magic bytes, regardless of its name."""

import re
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["pdf", "tiff", "heic", "picture", "recording"]

HEAD_BYTES = 1024  # how much of a file's start is searched for a signature
# Regular expressions, tried in order: AVIF, HEIC and MP4 all start with an `ftyp` box.
_SIGNATURES: dict[Format, bytes] = {
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "picture": rb"\x89PNG|\xff\xd8\xff|GIF8|BM....\0\0\0\0|RIFF....WEBP|....ftypavi[fs]|....ftypm[is]f1.{4,28}avif",
    "heic": rb"....ftyp(he[iv][cx]|hei[ms]|m[is]f1)",
    "recording": (  # video or sound
        rb"\0...(ftyp|moov|wide|free)|....mdat|\x1aE\xdf\xa3|R(IFF|F64)....(AVI |WAVE)|FORM....AIF|OggS|fLaC"
        rb"|caff|FLV\x01|ID3[\x02-\x04]|\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]|#!AMR"
        rb"|0&\xb2\x75|\0\0\x01\xba|(G.{187}){5}|(....G.{187}){5}"
    ),
    "pdf": rb"[^\0]*?%PDF-",  # PDF readers allow some text before the header
}
# The usual file name suffixes of the media that qvl opens.
_STILL = "png jpg jpeg jfif jpe jp2 webp avif gif bmp pbm pgm ppm tif tiff heic heif pdf"
_RECORDED = (
    "mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv 3gp ogv wav mp3 m4a aac flac ogg oga opus aif aiff wma amr"
)
RECORDING_SUFFIXES = frozenset(f".{each}" for each in _RECORDED.split())
SUFFIXES = RECORDING_SUFFIXES | {f".{each}" for each in _STILL.split()}


def format_of(data: bytes) -> Format | None:
    """Return the format whose signature `data` starts with, or None. Pillow may still open an unrecognised file."""
    head = data[:HEAD_BYTES]
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
