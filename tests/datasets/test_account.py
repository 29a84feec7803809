"""Every part of a dataset is used or named, and what can be read in two ways is asked."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from testbed import toy
from tests.datasets.test_sources import EXPECTED, IMAGES, LABELS, cifar, contents, npz, png, table, with_table
from uapforge import limits
from uapforge.core.inputs import load_dataset
from uapforge.core.models.classifier import _imagenet
from uapforge.datasets.choices import Choices
from uapforge.datasets.classes import Classes
from uapforge.errors import ChoiceError, InputError, LimitError
from uapforge.files import archives
from uapforge.files.cache import Cache
from uapforge.local.tensor_datasets import dataset_of

OTHERS, OTHER_LABELS = toy.stripes(8, seed=1, shape=(32, 32))
NAMES = [toy.CLASSES[label] for label in LABELS]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return lambda path, **choices: load_dataset(
        path, Cache(tmp_path_factory.mktemp("cache"), 10**9), Choices(**choices)
    )


def named(dataset):
    return [entry.name for entry in (*dataset.skipped, *dataset.unused)]


def flat(folder, images=IMAGES, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images, first):
        (folder / f"{number}.png").write_bytes(png(image))
    return folder


def written(folder, files):
    """Text, arrays and Parquet columns, by file name."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(content if isinstance(content, pa.Table) else pa.table(content), file)
        else:
            file.write_text(content) if isinstance(content, str) else np.save(file, content)
    return folder


def cells(images):
    return [{"bytes": png(image)} for image in images]


def with_class_label(column, values, names, images=IMAGES):
    features = {"info": {"features": {column: {"names": names, "_type": "ClassLabel"}}}}
    return pa.table({"image": cells(images), column: values}).replace_schema_metadata(
        {"huggingface": json.dumps(features)}
    )


def odd_suffixes(folder):
    for number, (image, name) in enumerate(zip(IMAGES, NAMES, strict=True)):
        suffix, format = [(".jp2", "JPEG2000"), ("", "PNG"), (".img", "BMP")][number % 3]
        (folder / name).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / name / f"{number}{suffix}", format)
    return folder


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


EVIDENT = {
    "odd suffixes": odd_suffixes,
    "metadata.jsonl": lambda f: written(
        flat(f), {"metadata.jsonl": lines({"file_name": f"{n}.png", "label": name} for n, name in enumerate(NAMES))}
    ),
    "train.csv": lambda f: written(flat(f / "images").parent, {"train.csv": table(row="{n}.png,{label}")}),
    "a Parquet table of files": lambda f: written(
        flat(f), {"metadata.parquet": {"path": [f"{n}.png" for n in range(12)], "label": LABELS}}
    ),
    "labels named for a split": lambda f: written(f, {"images.npy": IMAGES, "test_labels.npy": LABELS}),
    "paths from another machine": lambda f: with_table(f, table(row="C:\\data\\images\\{n}.png,{label}")),
    "the ends of paths": lambda f: written(
        toy.write_class_folders(f / "all", IMAGES, LABELS).parent, {"labels.csv": table(row="{name}/{n},{label}")}
    ),
    "a title with a usual word": lambda f: with_table(f, table("Target,ResNet-50\nfilename,label")),
    "names beside numbers from 1": lambda f: with_table(
        f, "filename,class_id,class_name\n" + "".join(f"{n}.png,{k + 1},{NAMES[n]}\n" for n, k in enumerate(LABELS))
    ),
    "predictions beside class folders": lambda f: written(
        toy.write_class_folders(f, IMAGES, LABELS), {"predictions.csv": table(row="{n}.png,down")}
    ),
    "labels as bytes": lambda f: npz(f, images=IMAGES, labels=np.array(NAMES, "S")),
    "ClassLabel": lambda f: written(f, {"a.parquet": with_class_label("kind", 3 - LABELS, toy.CLASSES[::-1])}),
    "an .npz in a folder": lambda f: npz(f, images=IMAGES, labels=LABELS).parent,
    "a folder inside each class": lambda f: toy.write_class_folders(
        f, IMAGES, LABELS, [f"{n}/images" for n in toy.CLASSES]
    ),
}


@pytest.mark.parametrize("form", EVIDENT)
def test_what_reads_in_one_way_is_read(tmp_path, load, form):
    dataset = load(EVIDENT[form](tmp_path))
    assert contents(dataset) == EXPECTED and not dataset.skipped


def split_folders(folder, train="train/{}", test="test/{}"):
    toy.write_class_folders(folder, OTHERS, OTHER_LABELS, [train.format(name) for name in toy.CLASSES])
    return toy.write_class_folders(folder, IMAGES, LABELS, [test.format(name) for name in toy.CLASSES])


def rows_of_others(row):
    return "".join(row.format(n=n, label=label) + "\n" for n, label in enumerate(OTHER_LABELS, 12))


def numbered_subfolders(folder):
    for half in (0, 1):
        rows = np.s_[6 * half : 6 * half + 6]
        toy.write_class_folders(folder, IMAGES[rows], LABELS[rows], [f"{name}/{half}" for name in toy.CLASSES])
    return folder


BOTH = np.concatenate([IMAGES, OTHERS])
TEST = {"split": "test"}
AMBIGUOUS = {
    "split folders": (split_folders, TEST),
    "splits inside classes": (lambda f: split_folders(f, "{}/seg_train", "{}/seg_test"), TEST),
    "split folders of arrays": (
        lambda f: written(
            f,
            {
                "train/images.npy": OTHERS,
                "train/labels.npy": OTHER_LABELS,
                "test/images.npy": IMAGES,
                "test/labels.npy": LABELS,
            },
        ),
        TEST,
    ),
    "MedMNIST": (
        lambda f: npz(f, train_images=OTHERS, train_labels=OTHER_LABELS, val_images=IMAGES, val_labels=LABELS[:, None]),
        {"split": "validation"},
    ),
    "Keras": (lambda f: npz(f, x_train=OTHERS, y_train=OTHER_LABELS, x_test=IMAGES, y_test=LABELS), TEST),
    "Parquet shards": (
        lambda f: written(
            f,
            {
                "data/train-00000.parquet": {"image": cells(OTHERS), "label": OTHER_LABELS},
                "data/test-00000.parquet": {"image": cells(IMAGES), "label": LABELS},
            },
        ),
        TEST,
    ),
    "a Parquet column of splits": (
        lambda f: written(
            f,
            {
                "a.parquet": {
                    "image": cells(BOTH),
                    "label": [*LABELS, *OTHER_LABELS],
                    "split": ["test"] * 12 + ["train"] * 8,
                }
            },
        ),
        TEST,
    ),
    "CIFAR batches": (lambda f: (f / "data_batch_1.bin").write_bytes(bytes(3073)) and cifar(f).parent, TEST),
    "a table a split": (
        lambda f: written(
            flat(f, BOTH),
            {
                "test.csv": table(row="{n}.png,{label}"),
                "train.csv": "filename,label\n" + rows_of_others("{n}.png,{label}"),
            },
        ),
        TEST,
    ),
    "a table a split, with names repeated": (
        lambda f: (
            flat(f / "train", OTHERS)
            and written(
                flat(f / "test").parent,
                {"test.csv": table(row="{n}.png,{label}"), "train.csv": "filename,label\n0.png,3\n"},
            )
        ),
        TEST,
    ),
    "a column of splits": (
        lambda f: written(
            flat(f, BOTH),
            {
                "labels.csv": table("filename,label,split", "{n}.png,{label},test")
                + rows_of_others("{n}.png,{label},train")
            },
        ),
        TEST,
    ),
    "a table in each split, with names repeated": (
        lambda f: (
            flat(f / "train/images", OTHERS)
            and written(
                flat(f / "test/images").parents[1],
                {"test/labels.csv": table(row="{n}.png,{label}"), "train/labels.csv": "filename,label\n0.png,3\n"},
            )
        ),
        TEST,
    ),
    "a column of splits that divides a folder": (
        lambda f: (
            flat(f / "test", IMAGES[:1], 99)
            and written(
                flat(f / "train", BOTH).parent,
                {
                    "labels.csv": table("filename,label,Data Set", "{n}.png,{label},valid")
                    + rows_of_others("{n}.png,{label},train")
                },
            )
        ),
        {"split": "val"},
    ),
    "two test splits": (lambda f: split_folders(f, "test_corrupted/{}", "test_clean/{}"), {"split": "test_clean"}),
    "splits in camel case": (lambda f: split_folders(f, "TrainImages/{}", "TestImages/{}"), TEST),
    "a Parquet shard a split, by a column": (
        lambda f: written(
            f,
            {
                "0.parquet": {"image": cells(OTHERS), "label": OTHER_LABELS, "split": ["train"] * 8},
                "1.parquet": {"image": cells(IMAGES), "label": LABELS, "split": ["test"] * 12},
            },
        ),
        TEST,
    ),
    "one-hot columns": (
        lambda f: written(
            flat(f),
            {
                "_classes.csv": f"filename,{','.join(toy.CLASSES)},width\n"
                + "".join(f"{n}.png,{','.join(map(str, np.eye(4, dtype=int)[k]))},32\n" for n, k in enumerate(LABELS))
            },
        ),
        {"labels_from": "one-hot"},
    ),
    "a table that contradicts the folders": (
        lambda f: written(
            toy.write_class_folders(f, IMAGES, LABELS, toy.CLASSES[::-1]), {"train.csv": table(row="{n}.png,{name}")}
        ),
        {"labels_from": "label"},
    ),
    "row numbers like file names": (
        lambda f: with_table(
            f, "id,img,label\n" + "".join(f"{(n + 1) % 12},{n}.png,{k}\n" for n, k in enumerate(LABELS))
        ),
        {"images_from": "img"},
    ),
    "a coordinate y": (
        lambda f: with_table(f, table("filename,x,y,breed", "{n}.png,7,1,{name}")),
        {"labels_from": "breed"},
    ),
    "two usual columns": (
        lambda f: with_table(f, table("filename,category,target", "{n}.png,pets,{label}")),
        {"labels_from": "target"},
    ),
    "numbered subfolders": (numbered_subfolders, {"labels_from": "folders:1"}),
    "captions": (
        lambda f: written(
            toy.write_class_folders(f, IMAGES, LABELS),
            {"metadata.csv": table("file_name,text", "{name}/{n}.png,photo {n}")},
        ),
        {"labels_from": "folders"},
    ),
    "an array of unknown meaning": (lambda f: npz(f, images=IMAGES, kinds=LABELS), {"labels_from": "kinds"}),
    "arrays and files": (
        lambda f: written(flat(f, OTHERS), {"images.npy": IMAGES, "labels.npy": LABELS}),
        {"images_from": "images.npy"},
    ),
    "two Parquet columns of images": (
        lambda f: written(f, {"a.parquet": {"left": cells(IMAGES), "right": cells(IMAGES[::-1]), "label": LABELS}}),
        {"images_from": "left"},
    ),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_what_reads_in_two_ways_is_asked_and_the_rest_is_named(tmp_path, load, form):
    write, choices = AMBIGUOUS[form]
    path = write(tmp_path)
    with pytest.raises(ChoiceError) as refusal:
        load(path)
    assert refusal.value.option == next(iter(choices)) and len(refusal.value.choices) > 1
    dataset = load(path, **choices)
    assert contents(dataset) == EXPECTED and not dataset.skipped
    assert dataset.unused or form == "an array of unknown meaning"


def test_all_merges_the_splits_and_none_drops_the_labels(tmp_path, load):
    summary = load(split_folders(tmp_path), split="all").summary()
    assert (summary["images"], summary["classes"], summary["labels_from"]) == (20, 4, "folders:2")
    assert load(tmp_path, split="test", labels_from="none").summary()["classes"] is None


@pytest.mark.parametrize("choices", [{"split": "test"}, {"labels_from": "kinds"}, {"images_from": "photos"}])
def test_a_choice_that_the_dataset_does_not_offer_is_refused(tmp_path, load, choices):
    with pytest.raises(InputError, match=next(iter(choices.values()))):
        load(npz(tmp_path, images=IMAGES, labels=LABELS), **choices)


@pytest.mark.parametrize(
    ("write", "option"),
    [
        (lambda f: written(flat(f), {"sample_submission.csv": table(row="{n}.png,0")}), "labels_from"),
        (lambda f: written(flat(f), {"labels.csv": table("id,filename,label", "{n},1{n}.jpg,{label}")}), "images_from"),
        (lambda f: written(f, {"b/images.npy": IMAGES, "a/labels.npy": LABELS}), "labels_from"),
        (lambda f: npz(f, images=IMAGES, classes=NAMES), "labels_from"),
    ],
)
def test_what_only_happens_to_fit_is_not_taken_without_asking(tmp_path, load, write, option):
    with pytest.raises(ChoiceError, match=option):
        load(write(tmp_path))


def test_one_table_does_not_label_the_same_names_in_two_splits(tmp_path, load):
    flat(tmp_path / "train"), flat(tmp_path / "test", IMAGES[::-1])
    with pytest.raises(InputError, match="could be any of 2 files"):
        load(written(tmp_path, {"labels.csv": table(row="{n}.png,{label}")}), split="test")


def test_a_damaged_or_huge_file_beside_sound_images_is_only_named(tmp_path, load):
    files = {"cache.npz": "junk", "embeddings.csv": "filename" + ",x" * 2048 + "\n0.png" + ",1" * 2048}
    dataset = load(written(toy.write_class_folders(tmp_path / "test", IMAGES, LABELS).parent, files), split="test")
    assert contents(dataset) == EXPECTED and named(dataset) == list(files)


@pytest.mark.parametrize(
    "names", [["bus", "car", "train", "van"], ["bullet train", "freight_train", "test tube", "van"]]
)
def test_classes_with_a_splits_word_are_no_splits(tmp_path, load, names):
    assert contents(load(toy.write_class_folders(tmp_path, IMAGES, LABELS, names)), Classes(4, names)) == EXPECTED


def test_a_dataset_of_dictionaries_is_asked_for_its_labels():
    rows = [{"img": image, "kind": label} for image, label in zip(IMAGES, LABELS, strict=True)]
    with pytest.raises(ChoiceError, match="'kind', 'none'"):
        dataset_of(rows)
    assert contents(dataset_of(rows, choices=Choices(labels_from="kind"))) == EXPECTED


FILES = st.dictionaries(
    st.tuples(
        st.sampled_from(["", "a/", "b/", "a/0/", "b/1/", ".hidden/"]),
        st.sampled_from(["one", "two", "images", "labels", "README"]),
        st.sampled_from([".png", ".png", ".png", "", ".dcm", ".npy", ".csv", ".txt"]),
    ).map("".join),
    st.booleans(),
    min_size=1,
    max_size=8,
)


@given(files=FILES)
@settings(max_examples=120)
def test_each_file_of_any_folder_is_used_or_named(tmp_path_factory, load, files):
    """Its content is an image or junk, whatever its name. Each question is answered with its first choice."""
    folder, pictures, choices = tmp_path_factory.mktemp("any"), {}, {}
    for image, (name, is_image) in zip(IMAGES, files.items(), strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(image) if is_image else b"junk")
        pictures[image.tobytes()] = name
    while True:
        try:
            dataset = load(folder, **choices)
            break
        except ChoiceError as question:
            assert question.option not in choices
            choices[question.option] = question.choices[0]
        except InputError:
            return
    used = {pictures[dataset.picture(row).tobytes()] for row in range(len(dataset))}
    left = {
        name
        for name in files
        if name in named(dataset) or (name.startswith(".hidden/") and ".hidden" in named(dataset))
    }
    assert not used & left and (used | left == set(files) or "images_from" in choices)


def test_a_preview_a_readme_and_other_arrays_are_named(tmp_path, load):
    files = {
        "images.npy": IMAGES,
        "labels.npy": LABELS,
        "masks.npy": IMAGES[..., 0],
        "mean.npy": np.ones(3),
        "README": "",
    }
    dataset = load(written(flat(tmp_path, OTHERS[:1]), files))
    assert contents(dataset) == EXPECTED and sorted(named(dataset)) == ["0.png", "README", "masks.npy", "mean.npy"]


def test_hidden_files_are_named_but_not_sent(tmp_path, load):
    folder = written(
        toy.write_class_folders(tmp_path / "data", IMAGES, LABELS), {".env": "secret", ".git/config": "secret"}
    )
    archives.zip_folder(folder, tmp_path / "sent.zip")
    assert (
        named(load(tmp_path / "sent.zip")) == [".env", ".git"] and b"secret" not in (tmp_path / "sent.zip").read_bytes()
    )


def test_each_page_of_a_tiff_is_an_image_and_other_frames_are_named(tmp_path, load):
    first, *pages = map(Image.fromarray, IMAGES)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[*pages, first.resize((8, 8))])
    Image.fromarray(OTHERS[0]).save(tmp_path / "moving.png", save_all=True, append_images=pages[:2])
    dataset = load(tmp_path)
    assert {pixels for pixels, _ in contents(dataset)} == {image.tobytes() for image in (*IMAGES, OTHERS[0])}
    assert named(dataset) == ["2 of the frames of moving.png", "1 of the frames of stack.tif"]


@pytest.mark.parametrize(("dtype", "scale"), [(np.int32, 1), (np.uint16, 1), (np.int32, 2**20)])
def test_wide_pixels_that_would_turn_black_or_white_are_named(tmp_path, load, dtype, scale):
    Image.fromarray(OTHERS[0, ..., 0].astype(dtype) * scale).save(flat(tmp_path) / "wide.tif")
    assert named(load(tmp_path)) == ["wide.tif"]


def test_an_image_under_two_labels_is_left_out_in_any_order(tmp_path, load):
    images, labels = np.concatenate([IMAGES, OTHERS[:2], OTHERS[:2]]), np.array([*LABELS, 0, 1, 0, 2])
    for rows in (np.s_[:], np.s_[::-1]):
        dataset = load(npz(tmp_path, images=images[rows], labels=labels[rows]))
        assert contents(dataset) == EXPECTED | {(OTHERS[0].tobytes(), 0)}
        assert len(dataset.skipped) == 1 and "the same image" in dataset.skipped[0].reason


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_file_that_an_archive_holds_twice_is_named(tmp_path, load):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for image in IMAGES[:2]:
            archive.writestr("a.png", png(image))
    assert named(load(tmp_path / "a.zip")) == ["a.png"]


def test_integers_are_indices_and_numerals_are_read_in_one_way(tmp_path, load):
    numerals = Classes(4, ["0", "1", "10", "2"])
    assert contents(load(npz(tmp_path, images=IMAGES, labels=LABELS)), numerals) == EXPECTED
    assert numerals.match(["0", "2"], [None] * 2).tolist() == [0, 3]
    assert numerals.match([None, None], [0, 2]).tolist() == [0, 2]
    assert numerals.match(["2", "3"], [None] * 2).tolist() == [2, 3]


def test_a_rows_index_decides_between_classes_of_one_name(tmp_path, load):
    names = [_imagenet().name(index) for index in range(1000)]
    dataset = load(written(tmp_path, {"a.parquet": with_class_label("label", [134, 517, 1], names, IMAGES[:3])}))
    assert {label for _, label in contents(dataset, _imagenet())} == {134, 517, 1}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_without_the_utf8_flag_keeps_its_names(tmp_path, load, encoding):
    name, stand_in = "Möwe".encode(encoding), "X" * len("Möwe".encode(encoding))
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w") as archive:
        archive.writestr(f"{stand_in}/0.png", png(IMAGES[0]))
        archive.writestr("Star/1.png", png(IMAGES[1]))
    file.write_bytes(file.read_bytes().replace(f"{stand_in}/".encode(), name + b"/"))
    assert set(load(file).labels) == {"Möwe", "Star"}


def test_too_many_rows_are_refused_before_any_is_read(tmp_path, load, monkeypatch):
    monkeypatch.setattr(Image, "fromarray", None)
    with pytest.raises(LimitError, match="2,000,000 images"):
        load(npz(tmp_path, images=np.zeros((limits.FILES + 1, 2, 2), np.uint8)))


def test_thirty_two_folders_deep_is_the_limit(tmp_path, load):
    for depth in (32, 33):
        with zipfile.ZipFile(tmp_path / f"{depth}.zip", "w") as archive:
            archive.writestr("d/" * depth + "0.png", png(IMAGES[0]))
    assert len(load(tmp_path / "32.zip")) == 1
    with pytest.raises(LimitError, match="32 folders deep"):
        load(tmp_path / "33.zip")
