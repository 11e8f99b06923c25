"""Documents, video and sound for the tests, and decoders that fail."""

import io
import signal
import struct
import time
import wave
from fractions import Fraction

import av
import numpy as np
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from tests.support.checkpoints import picture


def pdf_of(pictures, **options):
    """Each fills a page, at two pixels to a point."""
    canvas = Canvas(data := io.BytesIO(), invariant=True, **options)
    for each in pictures:
        canvas.setPageSize(size := (each.width / 2, each.height / 2))
        canvas.drawImage(ImageReader(each), 0, 0, *size)
        canvas.showPage()
    canvas.save()
    return data.getvalue()


def tiff_of(pictures, **options):
    pictures[0].save(data := io.BytesIO(), "TIFF", save_all=True, append_images=pictures[1:], **options)
    return data.getvalue()


def frames_of(count, size):
    return [picture(*size, seed) for seed in range(count)]


def video_of(frames, rate, container="mov", codec="png", times=None, options=None, sar=None):
    """Lossless, as it stands. `times` are in milliseconds."""
    with av.open(data := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, rate, options)
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if sar:
            stream.codec_context.sample_aspect_ratio = sar
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        for number, each in enumerate(frames):
            frame = av.VideoFrame.from_image(each)
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, 1 / Fraction(rate))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return data.getvalue()


def with_display_matrix(mov, a, b, c, d):
    """As a phone records how it was held: in the track's header, where (x, y) is shown at (ax + cy, bx + dy)."""
    at = mov.rindex(b"tkhd") + 44
    return mov[:at] + struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30) + mov[at + 36 :]


def chirp(samples, seed=0):
    """A rising tone that swells and fades, over faint noise, in steps that 16 bits hold."""
    rng = np.random.default_rng(seed)
    seconds = np.arange(samples) / 16000
    tone = 0.4 * np.sin(900 * seconds**2 + 700 * seconds) * np.cos(2 * seconds) + 0.002 * rng.standard_normal(samples)
    return (np.rint(tone * 32768) / 32768).astype(np.float32)


def wav_of(*channels, rate=16000):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(np.stack(channels, 1) * 32768).astype("<i2").tobytes())
    return data.getvalue()


def crashing(*_):
    signal.raise_signal(signal.SIGSEGV)  # on Windows, ctypes would turn a real bad read into an exception


def hanging(*_):
    time.sleep(600)


def swelling(*_):
    return bytearray(64 << 30)


def three_pages(*_):
    return [((84, 56), (42, 28))] * 3, []
