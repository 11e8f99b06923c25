"""From whatever a caller has to the upright RGB picture that a viewer would show."""

import base64
import binascii
import io
import logging
import os
from typing import NamedTuple, TypeAlias
from urllib.request import url2pathname

import numpy as np
from PIL import ExifTags, Image

from qvl.errors import QvlError
from qvl.files.plain import user_path

log = logging.getLogger("qvl")


_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture(NamedTuple):
    name: str  # for messages
    pixels: Image.Image  # RGB


PictureSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Picture


def open_picture(source: PictureSource, name: str = "the picture") -> Picture:
    """`name` stands in messages if the source has no name of its own."""
    if isinstance(source, Picture):
        return source
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise QvlError(f"{source} is a URL, and qvl fetches none; download the picture and give its path")
    if isinstance(source, str) and source.startswith("data:"):
        source = _from_data_url(source, name)
    try:
        if isinstance(source, str) and source.startswith("file://"):
            source = url2pathname(source.removeprefix("file://"))
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            source = user_path(source).read_bytes()
        if isinstance(source, bytes | bytearray | memoryview):
            source = Image.open(io.BytesIO(source))
        elif isinstance(source, np.ndarray):
            source = _from_array(source, name)
        elif not isinstance(source, Image.Image):
            raise QvlError(f"{name} is a {type(source).__name__}; give a path, bytes, a PIL image or an array")
        if 0 in source.size:
            raise QvlError(f"{name} has no pixels; give another picture")
        if (frames := getattr(source, "n_frames", 1)) > 1 and source.format != "MPO":  # an MPO's others are previews
            log.warning("%s has %d pages or frames, and only number %d is read", name, frames, source.tell() + 1)
        return Picture(name, _to_rgb(_upright(source)))
    except Image.UnidentifiedImageError:
        raise QvlError(f"{name} is not a picture in a format that Pillow reads; save it as PNG or JPEG") from None
    except Image.DecompressionBombError as error:
        raise QvlError(f"{name} is too large to decode ({error}); scale it down first") from None
    except AssertionError:  # how Pillow reports it
        raise QvlError(f"{name} is a PIL image whose file is closed; call its load() before closing it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise QvlError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}; check the file") from None


def _from_data_url(url: str, name: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise QvlError(f"{name} is not a valid base64 data URL ({error}); encode it again") from None


def _from_array(array: np.ndarray, name: str) -> Image.Image:
    if array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise QvlError(
            f"{name} is a {array.dtype} array of shape {array.shape}; give [height, width] or [height, width, 3 or 4], "
            "as uint8 or as floats from 0 to 1"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright(image: Image.Image) -> Image.Image:
    """Always a copy. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a mistyped one."""
    image.load()  # some formats apply their orientation here, and clear the tag
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image.copy()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        values = np.asarray(image, np.float32)
        white = (
            65535
            if image.mode.startswith("I;16")
            else next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        )
        image = Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
