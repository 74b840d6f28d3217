"""Image files and columns, against Pillow's decoding of the same bytes."""

import io
import shutil
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from shardmill import limits
from shardmill._flows.plan.ingest_plan import planning
from shardmill.errors import DataError, SpecError
from shardmill.reading import images
from shardmill.reading.cells import Habits
from shardmill.reading.fields import Field
from shardmill.reading.image_decoding import decoder
from shardmill.reading.image_files import BadImage, decode
from shardmill.reading.typed_rows import PartitionReader
from shardmill.sources import images as image_source
from shardmill.spec.load import make_spec
from shardmill.storage.fingerprints import Fingerprints
from shardmill.store.artifacts import Store
from tests.support.data.reading import saved
from tests.support.data.samples import FILES, FRAMES, encoded, picture

SHAPE = (12, 16, 3)
PHOTO = {"image": {"type": "image", "shape": list(SHAPE)}}


def by_pillow(content, shape=SHAPE):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    bands = [band.resize(shape[1::-1], Image.BILINEAR) for band in image.split()]
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[(*shape, 1)[2]]
    return np.asarray(Image.merge("RGBA", bands).convert(mode), int).reshape(shape)


@pytest.mark.parametrize("shape", [SHAPE, (12, 16, 4), (7, 5)])
@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_comes_out_in_the_declared_shape(kind, shape):
    pixels = decode(FILES[kind], shape)
    assert (pixels.shape, pixels.dtype) == (shape, np.uint8)
    assert np.abs(pixels - by_pillow(FILES[kind], shape)).max() <= (3 if kind == "large jpeg" else 1)


def test_an_animated_webp_never_reaches_the_decoder():
    content = encoded(picture(), "WEBP", **FRAMES)
    with pytest.raises(BadImage, match="animated WebP"):
        decode(content, SHAPE)
    with pytest.raises(tf.errors.InvalidArgumentError, match="animated WebP"):
        decoder(SHAPE)(tf.constant(content))


def test_sixteen_bits_keep_their_high_byte():
    deep = np.linspace(0, 65535, 35).astype(np.uint16).reshape(7, 5)
    assert (decode(encoded(Image.fromarray(deep)), (7, 5)) == deep >> 8).all()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_all_exif_orientations_come_out_upright(format, order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = order
        exif.update({0x010F: "A camera", 0x0112: orientation})
        content = encoded(picture(), format, exif=exif.tobytes())
        assert np.abs(decode(content, SHAPE) - by_pillow(content)).max() <= 1, orientation


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_leaves_the_image_as_it_is():
    for exif in (b"Exif\0\0", b"Exif\0\0II*\0\xff\xff\xff\xff", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"):
        assert (decode(encoded(picture(), "JPEG", exif=exif), SHAPE) == decode(FILES["jpeg"], SHAPE)).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_file_cut_anywhere_is_rejected(format):
    noise = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    content = encoded(Image.fromarray(noise), format)
    for size in range(3, len(content) - 30, len(content) // 25):
        with pytest.raises(BadImage, match="damaged or cut-short"):
            decode(content[:size], SHAPE)


def test_too_many_pixels_are_rejected_from_the_header(monkeypatch):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 10_000, 8, 2, 0, 0, 0)
    huge = FILES["png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["png"][33:]
    with pytest.raises(BadImage, match="200,000,000 pixels, and the limit is 150,000,000"):
        decode(huge, SHAPE)
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 300)
    with pytest.raises(BadImage, match="has 384 pixels"):
        decode(FILES["animated gif"], SHAPE)


def planned(folder, source, features=PHOTO, **keys):
    spec = make_spec({"name": "t", "sources": [source], "features": features, **keys}, folder)
    with planning(spec, Store(spec), Fingerprints()) as plan:
        return plan.tasks


def typed(tasks):
    return [
        batch
        for task in tasks
        for piece in task.source.pieces(task.partition)
        for batch in PartitionReader(task.source, task.partition, task.reading).read(piece)
    ]


def used(batches, name):
    return [value for batch in batches for value in batch.rows[name].filter(batch.usable).to_pylist()]


def rejected(batches):
    return {reject.place: reject.reason for batch in batches for reject in batch.rejects}


def keys_of(tasks):
    return {task.slot.key for task in tasks}


FOLDERS = {"path": "photos", "format": "images"}
CLASSES = {"column": "label", "task": "multiclass"}


def test_good_files_are_used_and_bad_ones_rejected_by_path(tmp_path):
    good = {
        "cat/_DSC1.JPG": FILES["jpeg"],
        "cat/old/grey.jpg": FILES["grey jpeg"],
        "dog/a.jpg": FILES["rgba png"],
    }
    bad = {"dog/cut.jpg": FILES["large jpeg"][:2000], "dog/empty.jpg": b""}
    clutter = ["cat/Thumbs.db", "cat/._a.jpg", "README.txt", "__MACOSX/cat/a.jpg", ".cache/a.jpg"]
    for name, content in {**good, **bad, **dict.fromkeys(clutter, b"junk")}.items():
        saved(tmp_path / "photos", content, name)
    batches = typed(planned(tmp_path, FOLDERS, {**PHOTO, "path": "keep"}, label=CLASSES))
    assert used(batches, "path") == list(good)
    assert used(batches, "label") == [b"cat", b"cat", b"dog"]
    assert used(batches, "image") == [decode(content, SHAPE).tobytes() for content in good.values()]
    assert rejected(batches) == {
        "dog/cut.jpg": "is a damaged or cut-short image",
        "dog/empty.jpg": "is empty",
    }


def test_other_formats_and_huge_files_are_rejected_not_overlooked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CELL_BYTES", 2000)
    saved(tmp_path, encoded(picture(), "TIFF"), "photos/cat/a.tif")
    saved(tmp_path, FILES["large jpeg"], "photos/cat/b.jpg")
    reasons = rejected(typed(planned(tmp_path, {**FOLDERS, "path": "photos/*/*"})))
    assert reasons["cat/a.tif"] == "is not a JPEG, PNG, GIF or WebP image"
    assert "the limit is" in reasons["cat/b.jpg"]


@pytest.mark.parametrize("tops", ["train val", "train test extra", "val test", "test"])
def test_split_folders_are_not_taken_for_classes(tmp_path, tops):
    for name in (f"{top}/cat/a.png" for top in tops.split()):
        saved(tmp_path / "photos", FILES["png"], name)
    with pytest.raises(SpecError, match="look like splits"):
        planned(tmp_path, FOLDERS, label=CLASSES)


def test_a_change_redoes_one_partition_and_a_move_none(tmp_path, monkeypatch):
    monkeypatch.setattr(image_source, "_PARTITION_BYTES", 2**18)
    monkeypatch.setattr(image_source, "PIECE_BYTES", 2**17)
    names = [f"{kind}/{number:02}.png" for kind in ("cat", "dog") for number in range(40)]
    for name in names:
        saved(tmp_path / "a/photos", FILES["png"], name)
    tasks = planned(tmp_path / "a", FOLDERS, {**PHOTO, "path": "keep"})
    assert len(tasks) > 4 and used(typed(tasks), "path") == names
    before = keys_of(planned(tmp_path / "a", FOLDERS))
    folder = shutil.move(tmp_path / "a", tmp_path / "b")
    assert keys_of(planned(folder, FOLDERS)) == before
    saved(folder, FILES["small png"], "photos/cat/07.png")
    changed = keys_of(planned(folder, FOLDERS))
    assert len(changed - before) == 1
    (folder / "photos/dog").rename(folder / "photos/wolf")
    assert keys_of(planned(folder, FOLDERS)) != changed


def test_a_table_of_paths_follows_the_files_it_names(tmp_path):
    saved(tmp_path, "image,n\na.png,1\nphotos\\b.jpg,2\nlater.png,3\n,4\n", "tables/t.csv")
    saved(tmp_path, FILES["png"], "tables/a.png")
    saved(tmp_path, FILES["jpeg"], "photos/b.jpg")
    source = {"path": "tables/t.csv"}
    batches = typed(tasks := planned(tmp_path, source))
    assert used(batches, "image") == [decode(FILES[kind], SHAPE).tobytes() for kind in ("png", "jpeg")]
    absent, blank = batches[0].rejects
    assert (absent.value, absent.reason) == ("later.png", "names no file beside the table or the spec")
    assert blank.reason == "is missing"
    seen = keys_of(tasks)
    assert keys_of(planned(tmp_path, source)) == seen
    for name in ("photos/b.jpg", "later.png"):
        saved(tmp_path, FILES["gif"], name)
        seen |= keys_of(planned(tmp_path, source))
    assert len(seen) == 3


def test_small_files_that_decode_large_come_in_bounded_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "PIECE_BYTES", 2000)
    cells = [{"bytes": FILES["png"] if row != 7 else None} for row in range(10)]
    pq.write_table(pa.table({"image": cells}), tmp_path / "t.parquet")
    features = {"image": {**PHOTO["image"], "column": "image.bytes"}}
    batches = typed(planned(tmp_path, {"path": "t.parquet"}, features))
    assert [batch.rows.num_rows for batch in batches] == [3, 3, 3, 1]
    assert rejected(batches) == {"row 8": "is missing"}


def converted(cells, shape=(2, 3), raw=False):
    values, faults = images.to_images(cells, Field("x", "x", "image", shape=shape, raw=raw), Habits())
    reasons = [next((why for rows, why in faults if rows[row]), None) for row in range(len(cells))]
    return [reason or value for reason, value in zip(reasons, values.to_pylist(), strict=True)]


def test_raw_files_are_checked_and_left_encoded():
    cells = pa.array([[FILES["gif"]], [FILES["png"][:60]], []])
    assert converted(cells, SHAPE, raw=True) == [
        FILES["gif"],
        "is a damaged or cut-short image",
        "is missing",
    ]


def test_lists_are_images_only_if_they_hold_pixels_of_the_shape():
    pixels = [0, 1, 2, 3, 4, 255]
    odd = [[*pixels[1:], value] for value in (0.5, 256, -1, None, float("nan"))]
    found = converted(pa.array([pixels, None, pixels[1:], *odd]))
    assert found[:3] == [pixels, "is missing", "does not have the shape [2, 3]"]
    assert all("not a whole number from 0 to 255" in reason for reason in found[3:])
    nested = pa.array([np.reshape(pixels, shape).tolist() for shape in [(2, 3), (3, 2)]])
    assert converted(nested) == [pixels, "does not have the shape [2, 3]"]


def test_channels_first_arrays_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((5, 3, 12, 16), np.uint8))
    with pytest.raises(DataError, match=r"shape \[3, 12, 16\], and the feature's is \[12, 16, 3\]"):
        typed(planned(tmp_path, {"arrays": {"image": "x.npy"}}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": {"x": "number"}, "model": {"type": "cnn"}}, "a cnn needs a feature of type `image`"),
        ({"features": {"x": {"type": "image", "shape": [3, 32, 32]}}}, r"\[height, width, channels\]"),
        ({"features": {"x": "image"}}, "shape"),
    ],
)
def test_mistakes_in_the_spec(tmp_path, keys, message):
    with pytest.raises(SpecError, match=message):
        make_spec({"name": "t", "sources": [FOLDERS], **keys}, tmp_path)
