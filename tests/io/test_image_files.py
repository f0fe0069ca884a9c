"""Decoding of image files in common formats, modes and orientations."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import mti_jax as mti
from mti_jax.io import image_files
from mti_jax.persistence import Photo

# Uniform blocks, which lossy formats preserve well. Every rotation and flip changes them.
PIXELS = np.array([[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[250] * 3, [0] * 3, [120] * 3]], np.uint8)
PIXELS = PIXELS.repeat(32, 0).repeat(32, 1)
RGB = Image.fromarray(PIXELS)


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options", "tolerance"),
    [
        ("a.png", RGB, {}, 0),
        ("a.webp", RGB, {"lossless": True}, 0),
        ("a.bmp", RGB, {}, 0),
        ("palette.gif", RGB.quantize(), {}, 0),
        ("opaque.png", RGB.convert("RGBA"), {}, 0),
        ("cmyk.tiff", RGB.convert("CMYK"), {}, 0),
        ("misnamed.jpg", RGB, {"format": "PNG"}, 0),
        ("a.jpg", RGB, {"progressive": True, "subsampling": 0}, 3),
        ("cmyk.jpg", RGB.convert("CMYK"), {}, 3),
        ("upright.jpg", Image.fromarray(np.rot90(PIXELS)), {"exif": build_exif(6), "subsampling": 0}, 3),
        ("mirrored.png", Image.fromarray(PIXELS[:, ::-1]), {"exif": build_exif(2)}, 0),
        ("animated.webp", RGB, {"lossless": True, "save_all": True, "append_images": [RGB.rotate(180)]}, 0),
    ],
)
def test_formats_and_modes_decode_to_the_displayed_pixels(tmp_path, name, image, options, tolerance):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(image_files.read_image(tmp_path / name).astype(int), PIXELS, atol=tolerance)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_each_exif_orientation_matches_pillow(tmp_path, name, orientation):
    RGB.save(tmp_path / name, exif=build_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(tmp_path / name))
    np.testing.assert_array_equal(image_files.read_image(tmp_path / name), expected)


def test_grey_of_any_depth_and_transparency(tmp_path):
    grey = PIXELS[..., 0]
    for image in (Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257)):
        image.save(tmp_path / "grey.png")
        np.testing.assert_array_equal(image_files.read_image(tmp_path / "grey.png"), np.dstack([grey] * 3))
    Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 255, 51]]], np.uint8)).save(tmp_path / "clear.png")
    assert image_files.read_image(tmp_path / "clear.png").tolist() == [[[255, 255, 255], [204, 204, 255]]]


def test_an_invalid_file_is_named_in_the_error(tmp_path):
    Image.new("1", (9000, 8000)).save(tmp_path / "big.png")
    Image.new("1", (20000, 20000)).save(tmp_path / "huge.png")
    Image.new("F", (2, 2)).save(tmp_path / "floats.tiff")
    RGB.save(tmp_path / "print.png", "EPS")
    (tmp_path / "cut.jpg").write_bytes(image_files.encode_image(PIXELS, "JPEG")[:-200])
    (tmp_path / "empty.png").touch()
    for name, message in {
        "big.png": "over 64,000,000 pixels",
        "huge.png": "over 64,000,000 pixels",
        "floats.tiff": "no fixed white",
        "print.png": "none of JPEG",
        "cut.jpg": "Truncated",
        "empty.png": "damaged",
        "missing.png": "No such file",
    }.items():
        with pytest.raises(mti.MTIError, match=f"{name}.*{message}"):
            image_files.read_image(tmp_path / name)


def test_a_directory_yields_its_photos_with_their_sidecar_files(tmp_path):
    with pytest.raises(mti.MTIError, match="holds no image"):
        Photo.read_all(tmp_path)
    for name in ("b.JPG", "a.png"):
        RGB.save(tmp_path / name)
    (tmp_path / "._a.png").write_bytes(b"AppleDouble metadata")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "a.yaml").write_text("question: Where?\nanswer: Here.")
    actual = [
        (photo.name, photo.question, photo.answer, photo.image.shape)
        for photo in Photo.read_all(tmp_path, question="What?", size=(20, 10))
    ]
    assert actual == [("a.png", "Where?", "Here.", (10, 20, 3)), ("b.JPG", "What?", None, (10, 20, 3))]
    (tmp_path / "c.heic").write_bytes(b"unsupported format")
    with pytest.raises(mti.MTIError, match=r"c\.heic is damaged, or is none of"):
        Photo.read_all(tmp_path)
