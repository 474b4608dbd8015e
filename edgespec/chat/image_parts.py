"""Reads the images of a message.

A string is never taken for a path or an address. So nothing that JSON can hold makes edgespec open or fetch anything.
"""

import base64
import binascii
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from edgespec.cancellation import check_cancelled
from edgespec.errors import EdgespecError
from edgespec.image import Image

ImageReaders = Mapping[str, Callable[[Mapping[str, Any], str], Image]]  # by a part's type. Each gets it, and its place
JSON_TYPES = str, int, float, Mapping, list, tuple, type(None)
DATA_URL = "data:image/jpeg;base64,..."
LOW_DETAIL_SIDE = 512  # pixels, as at OpenAI

# Keys that clients add to any message, part or tool, and that no model would be shown.
MARKINGS = frozenset({
    "id", "index", "status", "metadata", "timestamp", "created_at", "cache_control", "prompt_cache_breakpoint",
    "provider_specific_fields", "providerOptions", "extra_content", "annotations",
})  # fmt: skip
LABELS = "type", "media_type", "mime_type", "mimeType", "format", "uuid"  # an image's bytes say what it is


def parse_image(source: object, place: str) -> Image:
    """From a data URL or bare base64, or from what only a Python program can give: a Path, bytes or a PIL image."""
    check_cancelled()
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        return Image(bytes_in(source, place), f"`{place}`")
    if isinstance(source, JSON_TYPES):
        raise EdgespecError(f"`{place}` must be an image, as in {DATA_URL}")
    return Image(source, None if isinstance(source, os.PathLike) else f"`{place}`")  # type: ignore[arg-type]


def bytes_in(text: str, place: str) -> bytes:
    if head := re.match(r"\s*data:[^,]{0,200},", text, re.IGNORECASE):
        if not head[0].lower().endswith(";base64,"):
            raise EdgespecError(f"`{place}` is a data URL without base64. Send {DATA_URL}")
        text = text[head.end() :]
    elif re.search(r"[.:\\]", text[:4096]):
        raise EdgespecError(
            f"`{place}` is an address or a path, and edgespec neither fetches nor opens what a message names. "
            f"Send the image itself, as in {DATA_URL} In the library, give edgespec.Image(path)."
        )
    try:  # line breaks, missing padding and the alphabet for URLs are all common
        plain = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n")
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except (binascii.Error, UnicodeEncodeError) as error:
        raise EdgespecError(f"`{place}` is not valid base64. Encode the bytes of the image's file.") from error


def check_image_keys(part: Mapping[str, Any], place: str, known: Collection[str]) -> None:
    """Other servers have keys that crop or scale an image."""
    for key, value in part.items():
        if key not in known and key not in LABELS and key not in MARKINGS and value not in (None, "", [], {}):
            raise EdgespecError(f"`{place}.{str(key)[:64]}` is not supported. An image has {' and '.join(known)}.")


def in_detail(image: Image, detail: object, place: str) -> Image:
    if detail not in (None, "auto", "high", "original", "low"):
        raise EdgespecError(f"`{place}` must be auto, high, original or low.")
    return image.within(LOW_DETAIL_SIDE) if detail == "low" else image


def read_image_url(part: Mapping[str, Any], place: str) -> Image:
    """OpenAI's part. Some clients give the URL in place of the object that holds it."""
    check_image_keys(part, place, ("image_url", "detail"))
    source, detail, place = part.get("image_url"), part.get("detail"), f"{place}.image_url"
    if not isinstance(source, Mapping):
        return in_detail(parse_image(source, place), detail, f"{place}.detail")
    check_image_keys(source, place, ("url", "detail"))
    return in_detail(parse_image(source.get("url"), f"{place}.url"), source.get("detail") or detail, f"{place}.detail")


def read_image(part: Mapping[str, Any], place: str) -> Image:
    """Transformers' part."""
    key = next((key for key in ("image", "url", "path", "base64") if key in part), "image")
    check_image_keys(part, place, (key,))
    return parse_image(part.get(key), f"{place}.{key}")


IMAGE_READERS: ImageReaders = {"image_url": read_image_url, "image": read_image}
