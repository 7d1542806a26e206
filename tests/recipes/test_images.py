import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from mlkernels.recipes import InputError, Preprocessing, read_image
from mlkernels.recipes.images import (
    ImageDataset,
    convert_to_rgb,
    decoding,
    detect_bit_depth,
    files,
    read_geometry,
)

PREPROCESSING = Preprocessing((32, 48), [0] * 3, [1] * 3)


def write_photo(path, size=(800, 600), orientation=1):
    noise = np.random.default_rng(0).integers(0, 255, (9, 12, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise).resize(size).save(path, exif=exif.tobytes(), quality=95, chroma=444)
    return path


def write_png(path, width, height, bit_depth, color_type, rows):
    """Write a PNG of a kind that Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + r for r in rows)), b"IEND"]
    body = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))
    return path


def write_16_bit_images(directory, maxima):
    paths = [directory / f"{index}.png" for index in range(len(maxima))]
    for path, maximum in zip(paths, maxima, strict=True):
        Image.new("I;16", (4, 4), maximum).save(path)
    return paths


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("L", 100, "png", (100, 100, 100)),
        ("I;16", 100 * 256, "png", (100, 100, 100)),
        ("I;16", 100 * 256, "tif", (100, 100, 100)),
        ("I;16", 100 * 256, "pgm", (100, 100, 100)),
        ("I;16", 200, "pgm", (0, 0, 0)),
        ("I", 100 * 256, "tif", (100, 100, 100)),
        ("I", 100, "tif", (100, 100, 100)),
        ("F", 0.4, "tif", (102, 102, 102)),
        ("RGBA", (9, 8, 7, 255), "png", (9, 8, 7)),
        ("RGBA", (9, 8, 7, 0), "png", (255, 255, 255)),
        ("P", (9, 8, 7), "gif", (9, 8, 7)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_image_modes(tmp_path, mode, value, suffix, expected):
    Image.new(mode, (8, 8), value).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}").getpixel((0, 0)) == expected


@pytest.mark.parametrize(("mode", "value"), [("F", 7.5), ("F", np.nan), ("I", -1), ("I", 70000)])
def test_ambiguous_value_range_raises(tmp_path, mode, value):
    Image.new(mode, (8, 8), value).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: pixel values .* must be in"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # Displayed 90 degrees clockwise.
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / f"a.{suffix}", exif=exif)
    image = read_image(tmp_path / f"a.{suffix}")
    for converted in (image, convert_to_rgb(image)):
        assert np.asarray(converted)[..., 0].tolist() == [[0], [255]]


def test_corrupt_exif_is_ignored(tmp_path):
    Image.new("RGB", (3, 2), (9, 8, 7)).save(tmp_path / "a.png", exif=b"not a TIFF header")
    assert read_image(tmp_path / "a.png").getpixel((2, 1)) == (9, 8, 7)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_reduced_decoding_is_close_to_full_decoding(tmp_path, suffix, orientation):
    path = write_photo(tmp_path / f"a.{suffix}", orientation=orientation)
    difference = PREPROCESSING(PREPROCESSING.read(path)) - PREPROCESSING(read_image(path))
    assert 0 < 255 * difference.abs().mean() < 1


def test_only_min_size_reduces_a_jpeg(tmp_path):
    path = write_photo(tmp_path / "a.jpg", orientation=6)
    assert read_image(path, min_size=(100, 150)).size == (150, 200)
    assert read_image(path).size == read_geometry(path)[:2] == (600, 800)


def test_stored_preprocessing_keeps_full_decoding(tmp_path):
    stored = Preprocessing.from_config({"size": (32, 48), "mean": [0] * 3, "std": [1] * 3})
    path = write_photo(tmp_path / "a.jpg")
    expected = Image.open(path).resize((48, 32), Image.Resampling.BICUBIC)
    assert stored.read(path).tobytes() == expected.tobytes()


def test_data_set_decodes_as_prediction_does(tmp_path):
    paths = [write_photo(tmp_path / "a.jpg"), *write_16_bit_images(tmp_path, [4095])]
    preprocessing = replace(PREPROCESSING, bit_depth=12)
    for path, (actual, _) in zip(paths, ImageDataset(paths, [0, 0], preprocessing), strict=True):
        assert torch.equal(actual, preprocessing(preprocessing.read(path)))
    assert ImageDataset(paths, [0, 0], preprocessing.augmented())[1][0].min() == 1
    assert ImageDataset(paths, [0, 0], lambda image: image.size)[0][0] == (800, 600)


@pytest.mark.parametrize("name", ["IMG.HEIC", "misnamed.jpg"])
def test_heic_is_decoded_upright(tmp_path, name):
    pytest.importorskip("pillow_heif").register_heif_opener()
    path = write_photo(tmp_path / "a.heic", (128, 64), orientation=6).rename(tmp_path / name)
    expected = read_image(write_photo(tmp_path / "a.png", (128, 64), orientation=6))
    assert np.abs(np.int16(read_image(path)) - np.int16(expected)).mean() < 5
    assert read_geometry(path)[:2] == (64, 128)


def test_heic_without_the_plugin_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_register_heif_plugin", lambda: False)
    with pytest.raises(InputError, match=r"a\.heic: .* mlkernels-heads\[heic\]"):
        read_image(tmp_path / "a.heic")


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_accepted_and_pillow_keeps_its_limit(tmp_path):
    original_limit = Image.MAX_IMAGE_PIXELS
    with files.open_image_file(write_png(tmp_path / "a.png", 16320, 12288, 8, 0, [])) as image:
        assert image.width * image.height > 200e6
    assert original_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [20_000, 100_000])
def test_image_above_the_pixel_limit_raises(tmp_path, side):
    with pytest.raises(InputError, match=r"a\.png: .* limit of 300,000,000 pixels"):
        read_image(write_png(tmp_path / "a.png", side, side, 8, 0, []))


def test_threads_wait_for_the_pixel_budget(tmp_path, monkeypatch):
    """Each image exceeds the capacity, so it is decoded alone."""
    monkeypatch.setattr(decoding, "pixel_budget", files.PixelBudget(100))
    path, is_decoded = write_photo(tmp_path / "a.png", (16, 16)), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with decoding.decode_image(path, None, None):
            pool.submit(lambda: read_image(path) and is_decoded.set())
            assert not is_decoded.wait(0.1)
        assert is_decoded.wait(60)


@pytest.mark.parametrize(
    ("maxima", "expected"),
    [([], None), ([255], 8), ([300, 1023], 10), ([0, 1024], 12), ([9000], 14), ([5000, 65535], 16)],
)
def test_data_set_has_one_bit_depth(tmp_path, maxima, expected):
    paths = [write_photo(tmp_path / "a.jpg", (8, 8)), *write_16_bit_images(tmp_path, maxima)]
    assert detect_bit_depth(paths) == expected


def test_mixed_bit_depths_raise(tmp_path):
    with pytest.raises(InputError, match=r"1\.png has values up to 65535.*0\.png.*--bit-depth"):
        detect_bit_depth(write_16_bit_images(tmp_path, [4095, 65535]))


@pytest.mark.parametrize(
    ("bit_depth", "message"), [(None, "ambiguous"), (10, r"must be in \[0, 1023\]")]
)
def test_image_that_contradicts_the_bit_depth_raises(tmp_path, bit_depth, message):
    (path,) = write_16_bit_images(tmp_path, [4095])
    with pytest.raises(InputError, match=rf"0\.png: .*{message}.*--bit-depth"):
        read_image(path, bit_depth=bit_depth)


@pytest.mark.parametrize(("color_type", "alpha"), [(2, []), (6, [65535])])
def test_12_bit_color_keeps_its_low_bits(tmp_path, color_type, alpha):
    row = np.array([4095, 100 << 4, 7 << 4, *alpha], ">u2").tobytes()
    path = write_png(tmp_path / "a.png", 1, 1, 16, color_type, [row])
    assert detect_bit_depth([path]) == 12
    assert read_image(path, bit_depth=12).getpixel((0, 0)) == (255, 100, 7)


@pytest.mark.parametrize("shape", [(40, 160), (160, 40), (64, 64)])
def test_crops_vary_and_reach_every_edge(shape):
    y, x = np.meshgrid(*(np.linspace(0, 255, size) for size in shape), indexing="ij")
    image = Image.fromarray(np.stack([x, y, x], -1).astype(np.uint8))
    torch.manual_seed(0)
    crops = torch.stack([PREPROCESSING.augmented()(image)[:2].flatten(1) for _ in range(50)])
    starts, ends = crops.amin(2), crops.amax(2)
    assert (starts.amin(0) < 0.03).all()
    assert (ends.amax(0) > 0.97).all()
    assert 0.6 < (ends - starts).prod(1).min() < 0.75


@pytest.mark.parametrize(("options", "expected"), [({}, {True}), ({"mirror": True}, {True, False})])
def test_mirroring_needs_a_request(options, expected):
    image = Image.linear_gradient("L").rotate(90).convert("RGB")
    torch.manual_seed(0)
    rows = [PREPROCESSING.augmented(**options)(image)[0, 0] for _ in range(10)]
    assert {bool(row[0] < row[-1]) for row in rows} == expected
