"""An image reaches a model visible, and scaled once."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source
from PIL import Image

import mslite_train as mt

INK = np.zeros((4, 4), bool)
INK[1] = True
PIXELS = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)


@pytest.fixture
def seen(command):
    """What a model's last layer gets of an image, after the `body` that makes `p` of `x`."""

    def call(path, body="p = Identity (x)", constants=None, kind="float", channels=3):
        constants = {"w": np.eye(16 * channels, dtype=np.float32), **(constants or {})}
        net = source(f"{kind}[N, 4, 4, {channels}] x", f"{body} f = Flatten (p) y = MatMul (f, w)", constants)
        Path("net.ms").write_bytes(mt.make_trainable(net, batch_size=1))
        status, _, err = command(f"predict net.ms {path} -o out.npy")
        assert status == 0, err
        return np.load("out.npy").reshape(4, 4, channels)

    return call


def write_png(path, rows, depth, color_type, key):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 4, 4, depth, color_type, 0, 0, 0),
        b"tRNS": struct.pack(f">{len(key)}H", *key),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*item) for item in chunks.items()))


def write_stroke(kind, level):
    """A stroke of that gray. The transparent pixels hide the same gray, or one near it."""
    gray, alpha, near = np.full((4, 4), level, np.uint8), np.uint8(255 * INK), abs(level - 1)
    keyed, path = np.uint8(np.where(INK, level, near)), f"stroke.{kind if kind in ('gif', 'tif') else 'png'}"
    if kind in ("RGBA", "tif"):
        Image.fromarray(np.dstack([gray, gray, gray, alpha])).save(path)
    elif kind == "LA":
        Image.fromarray(np.dstack([gray, alpha])).save(path)
    elif kind in ("P", "gif"):
        image = Image.fromarray(np.uint8(INK))
        image.putpalette([near] * 3 + [level] * 3)
        image.save(path, transparency=0)
    elif kind in ("L", "RGB"):
        Image.fromarray(keyed).convert(kind).save(path, transparency=near if kind == "L" else (near,) * 3)
    elif kind == "L4":
        key = abs(level // 17 - 1)
        write_png(path, [bytes([level if row[0] else 17 * key] * 2) for row in INK], 4, 0, [key])
    else:
        channels = 3 if kind == "RGB16" else 1
        values = np.where(INK, level * 257, near * 256 + 7).repeat(channels, 1).astype(">u2")
        write_png(path, [row.tobytes() for row in values], 16, channels - 1, [near * 256 + 7] * channels)
    return path


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "L", "RGB", "L4", "L16", "RGB16", "gif", "tif"])
def test_strokes_on_a_transparent_background_stay_visible(seen, kind):
    for level, channels in ((0, 3), (255, 3), (255, 1)):
        wanted = np.dstack([INK if level else ~INK] * channels)
        np.testing.assert_allclose(seen(write_stroke(kind, level), channels=channels), wanted, atol=1e-6)


def test_black_and_white_strokes_get_a_gray_background_and_colors_a_white_one(seen):
    picture = np.zeros((4, 4, 4), np.uint8)
    picture[0], picture[2] = (0, 0, 0, 255), (255, 255, 255, 255)
    Image.fromarray(picture).save("both.png")
    np.testing.assert_allclose(seen("both.png")[:, 0, 0], [0, 128 / 255, 1, 128 / 255], atol=1e-6)
    picture[0], picture[2] = (255, 0, 0, 255), (0, 0, 255, 51)
    Image.fromarray(picture).save("colors.png")
    np.testing.assert_allclose(seen("colors.png")[:3, 0], [[1, 0, 0], [1, 1, 1], [0.8, 0.8, 1]], atol=1e-6)


def test_the_white_of_a_deep_image_is_1(seen):
    values = np.arange(16).reshape(4, 4) * 4369
    Image.fromarray(values.astype(np.uint16)).save("little.tif")
    Image.fromarray(values.astype(">u2")).save("big.tif")
    Path("ten.pgm").write_bytes(b"P5 4 4 1020\n" + (values // 4369 * 68).astype(">u2").tobytes())
    for path in ("little.tif", "big.tif", "ten.pgm"):
        np.testing.assert_allclose(seen(path, channels=1)[..., 0], values / 65535, atol=1e-6)


def write_gray_tiff(path, data, bits, photometric):
    """4 by 4 pixels in one strip, which follows the 8 bytes of the header."""
    tags = {256: 4, 257: 4, 258: bits, 259: 1, 262: photometric, 273: 8, 277: 1, 278: 4, 279: len(data)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    Path(path).write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def test_a_tiff_says_how_deep_it_is_and_whether_0_is_white(seen):
    shades = np.arange(16).reshape(4, 4)
    write_gray_tiff("12.tif", bytes.fromhex("".join(f"{273 * shade:03x}" for shade in shades.flat)), 12, 1)
    write_gray_tiff("16.tif", (65535 - 4369 * shades).astype("<u2").tobytes(), 16, 0)
    write_gray_tiff("8.tif", np.uint8(255 - 17 * shades).tobytes(), 8, 0)
    for path in ("12.tif", "16.tif", "8.tif"):
        np.testing.assert_allclose(seen(path, channels=1)[..., 0], shades / 15, atol=1e-6)


def test_an_image_that_cannot_be_read_is_not_left_out(seen, command):
    Path("photos").mkdir()
    Image.fromarray(PIXELS).save("photos/a.png")
    seen("photos")
    Path("photos/b.HEIC").touch()
    result = command("predict net.ms photos")
    assert "photos/b.HEIC" in result[2]
    assert result[0] == 1


MEAN = np.float32([0.4, 0.5, 0.6])
SCALINGS = {
    "none": ("p = Identity (x)", {}, PIXELS / 255),
    "divided": ("p = Div (x, a)", {"a": 255}, PIXELS / 255),
    "to both signs": ("m = Mul (a, x) p = Add (m, b)", {"a": 1 / 127.5, "b": -1}, PIXELS / 127.5 - 1),
    "centered bytes": ("p = Sub (x, a)", {"a": 255 * MEAN}, PIXELS - 255 * MEAN),
    "normalized bytes": ("m = Sub (x, a) p = Div (m, b)", {"a": 255 * MEAN, "b": 20}, (PIXELS - 255 * MEAN) / 20),
    "normalized": ("m = Sub (x, a) p = Div (m, b)", {"a": MEAN, "b": 0.25}, (PIXELS / 255 - MEAN) * 4),
    "enlarged": ("m = Mul (x, a) p = Sub (m, b)", {"a": 255, "b": 120}, PIXELS - 120.0),
    "moved first": ("m = Flatten (x) p = Div (m, a)", {"a": 255}, PIXELS / 255),
    "16 bits": ("p = Div (x, a)", {"a": 65535}, PIXELS / 255),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCALINGS)
def test_pixels_are_scaled_once(seen, name):
    body, constants, wanted = SCALINGS[name]
    Image.fromarray(PIXELS).save("photo.png")
    constants = {key: np.asarray(value, np.float32) for key, value in constants.items()}
    np.testing.assert_allclose(seen("photo.png", body, constants), wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The model is quantized")
@pytest.mark.parametrize(("scale", "zero"), [(1, 0), (1 / 255, 0), (1 / 128, 128)])
def test_a_quantized_input_takes_the_pixels_as_its_stored_values(seen, scale, zero):
    Image.fromarray(PIXELS).save("photo.png")
    constants = {"scale": np.asarray(scale, np.float32), "zero": np.asarray(zero, np.uint8)}
    found = seen("photo.png", "p = DequantizeLinear (x, scale, zero)", constants, "uint8")
    np.testing.assert_allclose(found, (PIXELS.astype(float) - zero) * scale, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "divisor", "is_image"),
    [("28, 28", 80, True), ("128, 6", 80, False), ("49, 10, 1", 80, False), ("8, 32", 255, True)],
)
def test_a_series_of_large_numbers_is_no_image(tmp_path, shape, divisor, is_image):
    size = np.prod([int(side) for side in shape.split(",")])
    constants = {"a": np.asarray(divisor, np.float32), "w": np.ones((size, 2), np.float32)}
    net = source(f"float[N, {shape}] x", "p = Div (x, a) f = Flatten (p) y = MatMul (f, w)", constants)
    mt.TrainModel(mt.make_trainable(net, batch_size=1)).export(tmp_path / "net.c")
    assert ("NET_INPUT_STD" in (tmp_path / "net.h").read_text()) == is_image


def test_an_input_of_bytes_takes_the_pixels(seen):
    Image.fromarray(PIXELS).save("photo.png")
    np.testing.assert_array_equal(seen("photo.png", "p = Cast <to = 1> (x)", kind="uint8"), PIXELS)


def test_a_file_that_records_no_scaling_keeps_the_one_that_it_trained_with(seen, command):
    from mslite_train.api.train_model import trainer_of
    from mslite_train.formats.msfile.manifest import Metadata

    Image.fromarray(PIXELS).save("photo.png")
    seen("photo.png", "p = Div (x, a)", {"a": np.asarray(255, np.float32)})
    with mt.TrainModel("net.ms") as model:
        model.export("net.c")
        trainer_of(model).file.set_metadata(Metadata())
        model.save("earlier.ms")
    assert "NET_INPUT_STD {0.00392156863f}" in Path("net.h").read_text()
    command("predict earlier.ms photo.png -o out.npy")
    np.testing.assert_allclose(np.load("out.npy").ravel(), PIXELS.ravel() / 255**2, rtol=1e-5)
