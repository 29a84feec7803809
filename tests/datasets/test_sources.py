import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from testbed import toy
from uapforge import limits
from uapforge.core.inputs import load_dataset
from uapforge.core.models.classifier import _imagenet
from uapforge.datasets.classes import Classes
from uapforge.errors import InputError, LimitError
from uapforge.files import archives
from uapforge.files.cache import Cache

IMAGES, LABELS = toy.stripes(12, shape=(32, 32))
CLASSES = Classes(4, toy.CLASSES)
EXPECTED = {(image.tobytes(), label) for image, label in zip(IMAGES, LABELS, strict=True)}


@pytest.fixture
def load(tmp_path_factory):
    return lambda path: load_dataset(path, Cache(tmp_path_factory.mktemp("cache"), 10**9))


def contents(dataset, classes=CLASSES):
    labels = classes.match(dataset.labels, dataset.indices)
    return {(dataset.picture(row).tobytes(), None if labels is None else labels[row]) for row in range(len(dataset))}


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def with_table(folder, text):
    toy.write_class_folders(folder, IMAGES, np.zeros(12, int), ["images"])
    (folder / "labels.csv").write_bytes(text.encode())
    return folder


def table(header="filename,label", row="images/{n}.png,{label}", end="\n"):
    rows = [row.format(n=n, label=label, name=toy.CLASSES[label]) for n, label in enumerate(LABELS)]
    return end.join([header, *rows, ""])


def npz(folder, **arrays):
    np.savez_compressed(folder / "data.npz", **arrays)
    return folder / "data.npz"


def parquet(folder):
    features = {"info": {"features": {"label": {"names": toy.CLASSES[::-1], "_type": "ClassLabel"}}}}
    rows = pa.table({"image": [{"bytes": png(image), "path": None} for image in IMAGES], "label": 3 - LABELS})
    pq.write_table(rows.replace_schema_metadata({"huggingface": json.dumps(features)}), folder / "train.parquet")
    return folder / "train.parquet"


def cifar(folder):
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)
    (folder / "test_batch.bin").write_bytes(np.column_stack([LABELS.astype(np.uint8), planes]).tobytes())
    return folder / "test_batch.bin"


def littered(folder, format):
    top = toy.write_class_folders(folder / "top/photos", IMAGES, LABELS)
    for name in ("../__MACOSX/photos/._0.png", ".DS_Store", "down/Thumbs.db", "README.md", "down/._1.png"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("litter")
    return folder / shutil.make_archive(folder / "photos", format, folder / "top")


CONTAINERS = {
    "class folders": lambda f: toy.write_class_folders(f, IMAGES, LABELS),
    "folders in capitals": lambda f: toy.write_class_folders(f, IMAGES, LABELS, [n.upper() for n in toy.CLASSES]),
    "numbered folders": lambda f: toy.write_class_folders(f, IMAGES, LABELS, ["00", "1", "2", "3"]),
    "zip": lambda f: littered(f, "zip"),
    "tar.gz": lambda f: littered(f, "gztar"),
    "npz": lambda f: npz(f, images=IMAGES, labels=LABELS),
    "npz NCHW float N×1": lambda f: npz(f, x=IMAGES.transpose(0, 3, 1, 2) / 255, y=LABELS[:, None]),
    "npz one-hot": lambda f: npz(f, X=IMAGES, Y=np.eye(4)[LABELS]),
    "npz with its own order": lambda f: npz(f, images=IMAGES, labels=3 - LABELS, classes=toy.CLASSES[::-1]),
    "parquet": parquet,
    "parquet folder": lambda f: parquet(f).parent,
    "cifar batch": cifar,
    "cifar folder": lambda f: cifar(f).parent,
    "csv": lambda f: with_table(f, table()),
    "csv from a spreadsheet": lambda f: with_table(
        f, table("\ufeffMy labels;\r\n;\r\n File Name ; LABEL", " IMAGES\\{n}.PNG ; {name} \r\n;", "\r\n")
    ),
    "csv without a header": lambda f: with_table(f, table("", "{n}\t{label}.0")),
    "csv from numpy.savetxt": lambda f: with_table(f, table(row="{n}.png,{label:.18e}")),
    "csv in another order": lambda f: with_table(f, table("id,label,note,path", '7,{label},"a, b",{n}.png')),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_one_set_of_images_is_the_same_in_every_container(tmp_path, tmp_path_factory, load, container):
    dataset = load(CONTAINERS[container](tmp_path))
    assert contents(dataset) == EXPECTED and not dataset.skipped
    assert dataset.sha256 == load(CONTAINERS["npz"](tmp_path_factory.mktemp("plain"))).sha256


def test_greyscale_arrays_equal_greyscale_files(tmp_path, load):
    files = load(toy.write_class_folders(tmp_path / "files", IMAGES[..., 0], LABELS))
    assert contents(files) == contents(load(npz(tmp_path, images=IMAGES[..., 0], labels=LABELS)))


def test_numbered_folders_are_not_taken_in_text_order(tmp_path, load):
    dataset = load(toy.write_class_folders(tmp_path, IMAGES, range(12), [str(n) for n in range(12)]))
    assert contents(dataset, Classes(12)) == {(image.tobytes(), n) for n, image in enumerate(IMAGES)}


def test_some_imagenet_classes_are_found_by_name_or_wordnet_id():
    labels = ["n01443537", "Great_White_Shark", "tabby cat", "999"]
    assert _imagenet().match(labels, [None] * 4).tolist() == [1, 2, 281, 999]
    with pytest.raises(InputError, match="names the classes 134, 517"):
        _imagenet().find("crane")


def test_names_are_never_matched_by_sort_order(tmp_path, load):
    with pytest.raises(InputError, match="have no names"):
        contents(load(toy.write_class_folders(tmp_path, IMAGES, LABELS)), Classes(4))


@pytest.mark.parametrize(("folder", "label"), [("holiday", None), ("down", 1)])
def test_a_lone_folder_is_a_label_only_if_it_is_a_class(tmp_path, load, folder, label):
    dataset = load(toy.write_class_folders(tmp_path, IMAGES, np.zeros(12, int), [folder]))
    assert {found for _, found in contents(dataset)} == {label}


def test_a_corrupt_image_is_named_and_repeats_are_counted(tmp_path, load):
    toy.write_class_folders(tmp_path, IMAGES, LABELS)
    (tmp_path / "down/cut.JPEG").write_bytes(png(IMAGES[0])[:200])
    Image.fromarray(IMAGES[1]).save(tmp_path / "down/again.bmp")
    summary = load(tmp_path).summary()
    assert (summary["images"], summary["repeats"]) == (12, 1)
    assert [entry["name"] for entry in summary["skipped"]] == ["down/cut.JPEG"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table() + "images/gone.png,1\n", "line 14: 'images/gone.png' is not among"),
        (table() + "images/0.png,3\n", "line 14: .* two different labels"),
        (table(row="images/{n}.png,"), "line 2: .* has no label"),
        (table("a,b,c", "x,{n}.jpeg,{name}"), "line 2: '0.jpeg' is not among the images, nor is any other"),
    ],
)
def test_a_faulty_table_names_its_line(tmp_path, load, text, message):
    with pytest.raises(InputError, match=message):
        load(with_table(tmp_path, text))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": IMAGES, "x_test": IMAGES}, "several splits.*'test', 'train', 'all'"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "12 images"),
        ({"images": IMAGES.astype(float)}, "save them as uint8"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "not a plain array"),
    ],
)
def test_faulty_arrays_name_the_cause(tmp_path, load, arrays, message):
    with pytest.raises(InputError, match=message):
        load(npz(tmp_path, **arrays))


@pytest.mark.parametrize("name", ["../escaped.png", "a/../../escaped.png", "..\\escaped.png", "{root}/escaped.png"])
def test_no_archive_writes_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name.format(root=tmp_path)), b"x")
    with pytest.raises(InputError, match="outside the archive"):
        archives.unpack(tmp_path / "a.zip", tmp_path / "inside")
    assert not (tmp_path / "escaped.png").exists()


def test_links_in_a_tar_are_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "link", "link")
    with pytest.raises(InputError, match="is a link"):
        archives.unpack(tmp_path / "a.tar", tmp_path / "inside")


def test_an_archive_that_expands_too_far_is_refused_before_it_is_written(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(65):
            archive.writestr(f"{number}.npy", bytes(2**24))
    with pytest.raises(LimitError, match="expands past"):
        archives.unpack(tmp_path / "a.zip", tmp_path / "inside")
    assert not (tmp_path / "inside").exists()


def test_too_many_files_are_refused(tmp_path, load, monkeypatch):
    monkeypatch.setattr(limits, "FILES", 5)
    with pytest.raises(LimitError, match="5 files"):
        load(littered(tmp_path, "tar"))
