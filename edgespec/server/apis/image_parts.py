"""The parts with which OpenAI's Responses and Anthropic's Messages give an image."""

from collections.abc import Mapping
from typing import Any

from edgespec.chat.image_parts import DATA_URL, check_image_keys, in_detail, parse_image
from edgespec.errors import EdgespecError
from edgespec.image import Image


def read_input_image(part: Mapping[str, Any], place: str) -> Image:
    if part.get("file_id"):
        raise EdgespecError(f"`{place}.file_id` names a file, and this server has none. Send image_url: {DATA_URL}")
    check_image_keys(part, place, ("image_url", "detail"))
    return in_detail(parse_image(part.get("image_url"), f"{place}.image_url"), part.get("detail"), f"{place}.detail")


def read_image_block(block: Mapping[str, Any], place: str) -> Image:
    check_image_keys(block, place, ("source", "transformations"))
    if block.get("transformations") not in (None, {}, {"oversized_image": "downsize"}):
        raise EdgespecError(f"`{place}.transformations` is not supported: a model scales every image. Leave it out.")
    source, place = block.get("source"), f"{place}.source"
    if not isinstance(source, dict) or source.get("type") not in ("base64", "url"):
        raise EdgespecError(f"`{place}` must be an object with the type base64, and the image in its data.")
    key = "data" if source["type"] == "base64" else "url"  # which may be a data URL
    check_image_keys(source, place, (key,))
    return parse_image(source.get(key), f"{place}.{key}")
