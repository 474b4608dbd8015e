"""Photos as people have them are decoded as a viewer shows them, and any other file gets a clear error."""

import copy
import hashlib
import io
import pickle
import random
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from pictures import BLUE, CORNERS, RED, file_of, plain, quarters
from PIL import ImageCms

from edgespec import EdgespecError, image, pixels
from edgespec.image import Image

FORMATS = list(pixels.PLUGINS)


def corners_of(array):
    return np.array([array[2, 2], array[2, -3], array[-3, 2], array[-3, -3]], int)


def check_upright(seen, shape=(32, 64, 3)):
    assert (seen.shape, seen.dtype, seen.flags.c_contiguous) == (shape, np.uint8, True)
    assert np.abs(corners_of(seen) - CORNERS).max() <= 12


def with_orientation(number):
    (exif := PIL.Image.Exif())[0x0112] = number
    return exif


def png_claiming(width, height):
    data = plain(RED)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_decoded(format):
    check_upright((made := Image(file_of(quarters(), format))).pixels())
    assert made.data_url().startswith(f"data:image/{format.lower()};base64,")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says(format, orientation):
    (upright := quarters()).getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse
    stored = PIL.Image.fromarray(np.asarray(PIL.ImageOps.exif_transpose(upright)))
    data = file_of(stored, format, exif=with_orientation(orientation))
    check_upright(Image(data).pixels())
    check_upright(Image(PIL.Image.open(io.BytesIO(data))).pixels())
    check_upright(Image(data).within(48).pixels(), (24, 48, 3))


def test_damaged_exif_and_profiles_are_passed_over():
    check_upright(Image(file_of(quarters(), "JPEG", exif=b"Exif\0\0nonsense", icc_profile=b"none")).pixels())


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 8))]}),
        ("RGB", "GIF", {"save_all": True, "append_images": [PIL.Image.new("RGB", (64, 32))]}),
        ("RGBA", "WEBP", {"save_all": True, "append_images": [PIL.Image.new("RGB", (64, 32))]}),
    ],
)
def test_other_channels_and_further_frames(mode, format, options):
    check_upright(Image(file_of(quarters().convert(mode), format, **options)).pixels())


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    for mode in ("RGB", "RGBA"):
        data = file_of(PIL.Image.new("RGB", (8, 8), RED).convert(mode), icc_profile=swapped)
        assert np.abs(Image(data).pixels()[0, 0].astype(int) - BLUE).max() <= 2


def test_16_bits_are_scaled_and_not_clipped():
    grey = PIL.Image.fromarray(np.array([[0, 0x4000, 0x8000, 0xFFFF]], np.uint16))
    assert Image(file_of(grey)).pixels()[0].tolist() == [[shade] * 3 for shade in (0, 64, 128, 255)]
    assert Image(file_of(grey, transparency=0x4000)).pixels()[0, :, 0].tolist() == [0, 255, 128, 255]


def test_what_is_transparent_is_white_unless_all_else_is():
    def seen(mode, values, **options):
        (picture := PIL.Image.new(mode, (len(values), 1))).putdata(values)
        if mode == "P":
            picture.putpalette([0, 0, 0, *RED])
        return Image(file_of(picture, **options)).pixels()[0].tolist()

    white, black = [255] * 3, [0] * 3
    assert seen("RGBA", [(0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 255, 128)]) == [white, black, [127, 127, 255]]
    assert seen("LA", [(0, 0), (0, 255)]) == seen("L", [9, 0], transparency=9) == [white, black]
    assert seen("P", [0, 1], transparency=0) == seen("P", [0, 1], format="GIF", transparency=0) == [white, list(RED)]
    assert seen("RGBA", [(0, 0, 0, 0), (255, 255, 255, 255)]) == [black, white]


def test_48_megapixels_are_halved_while_they_are_decoded(monkeypatch):
    data = file_of(quarters((6000, 8000)).transpose(PIL.Image.Transpose.ROTATE_90), "JPEG", exif=with_orientation(6))
    monkeypatch.delattr(PIL.Image.Image, "reduce")  # which needs the whole picture in memory
    check_upright(Image(data).pixels(), (4000, 3000, 3))


def test_other_formats_are_halved_afterwards(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_KEPT_PIXELS", 2048)
    check_upright(Image(file_of(quarters((256, 128)).convert("P"))).pixels())
    assert Image(file_of(quarters((9000, 1)), "JPEG")).pixels().shape[0] == 1


def test_an_image_is_known_by_its_bytes(tmp_path):
    (path := tmp_path / "été à Oslo.jpg").write_bytes(data := plain(RED))
    made = Image(data)
    same = {made, Image(path), Image(str(path)), copy.deepcopy(made), pickle.loads(pickle.dumps(made))}
    assert same == {made} and made != Image(plain(BLUE)) and made.within(32) is made
    assert (made.data, made.digest, made.size) == (data, hashlib.sha256(data).digest(), (32, 32))
    with pytest.raises(AttributeError):
        made.data = b""


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "is empty"),
        (b"<svg></svg>", "is not an image in JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is not an image"),
        (file_of(quarters(), "PCX"), "is not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC.*Export it as JPEG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "HEIC"),
        (plain(RED)[:20], "damaged or cut off"),
        (png_claiming(30_000, 30_000), "30,000 x 30,000 pixels, and the limit is 80,000,000"),
        (png_claiming(70_000, 1), "65,535 on a side"),
        (PIL.Image.new("RGB", (0, 4)), "has no pixels"),
        (PIL.Image.new("F", (4, 4)), "32 bits"),
        (np.zeros((4, 4, 3), np.uint8), "not ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_an_image_is_refused_at_once(source, words):
    with pytest.raises(EdgespecError, match=f"^Mine .*{words}"):
        Image(source, "Mine")


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    for path, words in ((tmp_path / "none.png", "No such file"), (tmp_path, "Is a directory"), ("a\0b", "null")):
        with pytest.raises(EdgespecError, match=words):
            Image(path)
    monkeypatch.setattr(image, "MAX_BYTES", 1 << 20)
    (tmp_path / "large.png").write_bytes(plain(RED) + bytes(1 << 20))
    with pytest.raises(EdgespecError, match=r"large\.png is larger than the limit of 1 MiB"):
        Image(tmp_path / "large.png")


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_off_is_refused(format):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    data = file_of(noise, format)
    with pytest.raises(EdgespecError, match="Mine is damaged or cut off"):
        Image(data[: len(data) * 2 // 3], "Mine").pixels()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_decoded_or_refused(format, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 1 << 20)
    monkeypatch.setattr(pixels, "MAX_JPEG_PIXELS", 1 << 20)
    draw, whole, refused = random.Random(0), file_of(quarters(), format, exif=with_orientation(6)), 0
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(3):
            data[draw.randrange(min(len(data), 400))] = draw.randrange(256)
        try:
            assert Image(data).pixels().shape[2] == 3
        except EdgespecError:
            refused += 1
    assert refused
