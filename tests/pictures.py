"""Draws the images that tests use."""

import base64
import io

import PIL.Image

RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
CORNERS = [RED, GREEN, BLUE, YELLOW]


def quarters(size=(64, 32)):
    """CORNERS, in reading order. No turn or mirror image of it equals another."""
    picture = PIL.Image.new("RGB", (2, 2))
    picture.putdata(CORNERS)
    return picture.resize(size, PIL.Image.Resampling.NEAREST)


def file_of(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def plain(colour, size=(32, 32), format="PNG"):
    return file_of(PIL.Image.new("RGB", size, colour), format)


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def image_part(data, **more):
    return {"type": "image_url", "image_url": {"url": data_url(data), **more}}


def text_part(text):
    return {"type": "text", "text": text}
