"""Decodes an image's file with Pillow into what a viewer would show: upright, opaque, and in sRGB."""

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ExifTags, ImageCms
from PIL.Image import Image as Picture
from PIL.Image import Transpose

from edgespec.errors import EdgespecError

# No other of Pillow's readers sees a file. Some are little tested, and the one for PostScript runs another program.
PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WEBP": "WebP", "GIF": "Gif", "AVIF": "Avif", "BMP": "Bmp", "TIFF": "Tiff"}
FORMAT_NAMES = "JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF"
HEIC_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"

MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 210_000_000  # a JPEG is reduced while it is decoded
MAX_SIDE = 65_535
MAX_KEPT_PIXELS = 40_000_000  # a larger image's sides are halved until it fits, which leaves more than encoders read

UPRIGHT = {  # by EXIF's orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
NEARLY_WHITE = 224
BAND_PIXELS = 1 << 20


def header_of(data: bytes, name: str) -> tuple[str, tuple[int, int]]:
    """The media type and the size."""
    with opened(data, name) as picture:
        return f"image/{format_of(data)}".lower(), picture.size


def decode(data: bytes, name: str) -> NDArray[np.uint8]:
    """Of an animation, or a file with several pages, the first frame."""
    with opened(data, name) as picture:
        factor = reduction_of(picture)
        picture.draft(None, (max(1, picture.width // factor), max(1, picture.height // factor)))
        return as_array(as_seen(picture, name))


def thumbnail(data: bytes, name: str, side: int) -> Picture:
    with opened(data, name) as picture:
        picture.draft(None, (side, side))
        small = as_seen(picture, name)
        small.thumbnail((side, side))
        small.info = {}  # it has been turned, and has its colours
        return small.copy()


def as_png(picture: object, name: str) -> bytes:
    if not isinstance(picture, Picture):
        raise EdgespecError(f"{name} must be a path, a file's bytes or a PIL image, not {type(picture).__name__}.")
    check_size(picture, name)
    with decoding(name):
        as_seen(picture, name).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None, transparency=None)
    return file.getvalue()


def format_of(start: bytes) -> str | None:
    """From a file's first 16 bytes."""
    for format, plugin in PLUGINS.items():
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        _, accepts = PIL.Image.OPEN[format]
        if accepts and accepts(start[:16]) is True:
            return format
    return None


def is_heic(start: bytes) -> bool:
    """Its first box lists the brands that it conforms to."""
    return start[4:8] == b"ftyp" and any(brand in start[8:40] for brand in HEIC_BRANDS)


@contextmanager
def opened(data: bytes, name: str) -> Iterator[Picture]:
    """Not with PIL.Image.open, whose own limit on pixels is one setting for the whole process."""
    if not data:
        raise EdgespecError(f"{name} is empty. Give an image in {FORMAT_NAMES}.")
    if is_heic(data):
        raise EdgespecError(f"{name} is in HEIC, which edgespec cannot decode. Export it as JPEG.")
    if not (format := format_of(data)):
        raise EdgespecError(f"{name} is not an image in {FORMAT_NAMES}. Give a file in one of these formats.")
    reader, _ = PIL.Image.OPEN[format]
    with decoding(name), reader(io.BytesIO(data), "") as picture:
        check_size(picture, name)
        yield picture


@contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        yield
    except (EdgespecError, MemoryError):
        raise
    except PIL.Image.DecompressionBombError as error:
        raise EdgespecError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from error
    except Exception as error:  # Pillow's readers raise errors of many kinds on a damaged file
        raise EdgespecError(f"{name} is damaged or cut off ({error}). Save or copy it again.") from error


def check_size(picture: Picture, name: str) -> None:
    (width, height), limit = picture.size, MAX_JPEG_PIXELS if picture.format in ("JPEG", "MPO") else MAX_PIXELS
    if not width * height:
        raise EdgespecError(f"{name} has no pixels. Give another image.")
    if width * height > limit or max(width, height) > MAX_SIDE:
        raise EdgespecError(
            f"{name} has {width:,} x {height:,} pixels, and the limit is {limit:,} in all and {MAX_SIDE:,} on a side. "
            "Scale it down."
        )


def reduction_of(picture: Picture) -> int:
    factor = 1
    while picture.width * picture.height > MAX_KEPT_PIXELS * factor**2:
        factor *= 2
    return factor


def as_seen(picture: Picture, name: str) -> Picture:
    picture.load()  # first, because a PNG's EXIF may follow its pixels, and a TIFF turns itself
    turn, profile = turn_of(picture), picture.info.get("icc_profile")
    picture = with_plain_channels(picture, name)
    if (factor := reduction_of(picture)) > 1:
        picture = picture.reduce(factor)
    if picture.mode in ("LA", "RGBA"):
        picture = on_background(in_srgb(picture.convert(picture.mode[:-1]), profile), picture.getchannel("A"))
    else:
        picture = in_srgb(picture, profile)
    return picture if turn is None else picture.transpose(turn)


def turn_of(picture: Picture) -> Transpose | None:
    with suppress(Exception):  # a viewer shows a photo whose EXIF is damaged
        return UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def with_plain_channels(picture: Picture, name: str) -> Picture:
    """L, LA, RGB, RGBA or CMYK, with 8 bits each."""
    if picture.mode in ("I", "F"):
        raise EdgespecError(f"{name} has samples of 32 bits, which do not say what is white. Save it with 8 or 16.")
    if picture.mode.startswith("I;16"):  # Pillow's conversion would clip these, and leave nearly all of them white
        samples = np.asarray(picture)
        grey = PIL.Image.fromarray((samples >> 8).astype(np.uint8))
        if "transparency" in picture.info:
            grey.putalpha(PIL.Image.fromarray(samples != picture.info["transparency"]))
        return grey
    is_grey = PIL.Image.getmodebase(picture.mode) == "L"
    mode = "CMYK" if picture.mode == "CMYK" else ("L" if is_grey else "RGB") + "A" * picture.has_transparency_data
    return picture if picture.mode == mode else picture.convert(mode)


def in_srgb(picture: Picture, profile: bytes | None) -> Picture:
    """A profile that is damaged, or is for other channels, is passed over, as viewers do."""
    if profile:
        with suppress(ImageCms.PyCMSError, OSError, TypeError, ValueError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
                transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), picture.mode, "RGB")
                return transform.apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def on_background(picture: Picture, alpha: Picture) -> Picture:
    """White, unless nothing would show on that."""
    shades = picture.convert("L").histogram(mask=alpha)
    is_all_white = any(shades) and not any(shades[:NEARLY_WHITE])
    background = PIL.Image.new("RGB", picture.size, "black" if is_all_white else "white")
    background.paste(picture, mask=alpha)
    return background


def as_array(picture: Picture) -> NDArray[np.uint8]:
    """In bands, since Pillow would hold two more copies of the whole on the way."""
    width, height = picture.size
    array, rows = np.empty((height, width, 3), np.uint8), BAND_PIXELS // width
    for top in range(0, height, rows):
        array[top : top + rows] = np.asarray(picture.crop((0, top, width, min(top + rows, height))))
    return array
