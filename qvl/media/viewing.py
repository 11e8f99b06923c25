"""Converts a decoded image to the upright RGB picture that a viewer would show."""

import io
import struct
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image

_STRIP_PIXELS = 1 << 20  # pixels converted at a time, so that a large picture needs no large intermediates
_TRANSPOSES = {  # keyed by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UNMULTIPLIED = {"RGBa": "RGBA", "La": "LA"}  # from modes with premultiplied alpha to those with straight alpha


def strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Cut the image into horizontal strips, and yield each as (top row, strip)."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def as_viewed(image: Image.Image, owned: bool) -> Image.Image:
    """Return the image upright and in RGB, with transparency composited on white.

    An `owned` image may be returned itself or closed. Any other is left alone, and the result shares nothing with it.
    """
    _decode(image)  # some formats apply their orientation here, and clear the tag
    transpose = _upright_transpose(image)
    if image.mode == "RGB" and not image.has_transparency_data:
        result = image if owned or transpose is not None else image.copy()
    else:
        result = Image.new("RGB", image.size)
        to_rgb = _converter(image)
        for top, strip in strips(image):
            result.paste(to_rgb(strip), (0, top))
        if owned:
            image.close()
    return result if transpose is None else result.transpose(transpose)


def _decode(image: Image.Image) -> None:
    """Load the pixels, hiding a TIFF's file name from Pillow meanwhile.

    Given the name, Pillow memory-maps an uncompressed TIFF, and scrambles one that is stored sideways.
    """
    name = vars(image).get("filename")
    if image.format == "TIFF" and name:
        vars(image)["filename"] = ""
    try:
        image.load()
    finally:
        vars(image).update({"filename": name} if name else {})


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the rotation or flip that the EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` would also rewrite the other tags, and fails on one of the wrong type.
    """
    try:
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers show a picture whose tags are broken
        return None


def is_sideways(image: Image.Image) -> bool:
    """Return whether the EXIF orientation swaps the image's width and height."""
    return _upright_transpose(image) in [_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]


def _converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return the function that converts a strip of this image to RGB."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        return _deep_grey_converter(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):  # CMYK colours depend on the profile
        from PIL import ImageCms

        try:
            return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply
        except ImageCms.PyCMSError:  # ignore a broken profile, as viewers do
            pass
    return _on_white


def _on_white(strip: Image.Image) -> Image.Image:
    strip = strip.convert(_UNMULTIPLIED[strip.mode]) if strip.mode in _UNMULTIPLIED else strip
    if strip.has_transparency_data:
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip.convert("RGB")


def _deep_grey_converter(image: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """Return a function that scales strips of a greyscale image with more than 8 bits per pixel to 8-bit RGB."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 4095.0 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535.0
    elif image.format == "PPM" and image.mode == "I":
        white = 65535.0
    else:  # other formats state no range, so infer it from the brightest pixel
        highest = max(float(np.nan_to_num(np.asarray(strip), posinf=0).max()) for _, strip in strips(image))
        white = next((top for top in (1, 255, 65535) if highest <= top), highest)
    zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0

    def to_rgb(strip: Image.Image) -> Image.Image:
        values = np.nan_to_num(np.asarray(strip, np.float32))
        grey = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
        grey = 255 - grey if zero_is_white else grey
        grey[values == image.info.get("transparency", np.nan)] = 255
        return Image.fromarray(grey).convert("RGB")

    return to_rgb
