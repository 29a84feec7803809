import errno
import os
import shutil
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uapforge.core.inputs import load_dataset
from uapforge.datasets.decoded import Decoded
from uapforge.datasets.pictures import Transform
from uapforge.errors import DiskError
from uapforge.files import cache as cache_module
from uapforge.files.cache import Cache

DATA = bytes(range(256)) * 4
DAMAGE = {
    "remove": lambda file, _: file.unlink(),
    "truncate": lambda file, at: os.truncate(file, at % max(1, file.stat().st_size)),
    "zero": lambda file, _: file.write_bytes(bytes(file.stat().st_size)),
    "flip": lambda file, at: file.write_bytes(flipped(file.read_bytes(), at)),
}


def flipped(data, at):
    return bytes(byte ^ (position == at % len(data)) for position, byte in enumerate(data))


def files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def read_file(cache, key="key", data=DATA, built=None):
    def build(new):
        (built if built is not None else []).append((new / "file").write_bytes(data))

    return cache.files(key, build, lambda folder: (folder / "file").read_bytes())


@given(st.lists(st.tuples(st.sampled_from(list(DAMAGE)), st.integers(0, 9), st.integers(0, 5000)), max_size=5))
def test_no_damage_changes_what_the_cache_gives(tmp_path_factory, harms):
    cache = Cache(tmp_path_factory.mktemp("cache"), 10**9)
    for harm in [*harms, None]:
        assert cache.value("key", lambda: DATA) == read_file(cache) == DATA
        slots = cache.slots("key", len(DATA))
        for number, value in ((0, DATA), (2, DATA[::-1])):
            assert slots.get(number) in (None, value)
            slots.put(number, value)
            assert slots.get(number) == value
        assert slots.get(1) is None
        if harm:
            kind, which, at = harm
            DAMAGE[kind](files_in(cache.root)[which % 4], at)


@pytest.mark.parametrize("checksums_up_to", [0, 10**6])
def test_an_entry_is_built_once_until_it_is_harmed(tmp_path, monkeypatch, checksums_up_to):
    monkeypatch.setattr(cache_module, "_CHECKSUMS_UP_TO_BYTES", checksums_up_to)
    cache, built = Cache(tmp_path, 10**9), []
    assert read_file(cache, built=built) == read_file(cache, built=built) and len(built) == 1
    time.sleep(0.02)  # file times are coarse
    DAMAGE["flip"](next(tmp_path.rglob("file")), 5)
    assert read_file(cache, built=built) == DATA and len(built) == 2


def test_a_cleaner_may_strike_as_an_entry_is_built_and_as_it_is_read(tmp_path):
    root, struck = tmp_path / "cache", set()

    def strike_once(step):
        if step not in struck:
            struck.add(step)
            shutil.rmtree(root)

    def build(new):
        strike_once("build")
        (new / "file").write_bytes(DATA)

    def load(folder):
        strike_once("load")
        return (folder / "file").read_bytes()

    assert Cache(root, 10**9).files("key", build, load) == DATA


def test_a_file_that_went_before_its_entry_was_finished_is_not_missing_for_good(tmp_path):
    builds = []

    def build(new):
        builds.append((new / "file").write_bytes(DATA))
        if len(builds) == 1:
            (new / "file").unlink()

    cache = Cache(tmp_path, 10**9)
    assert cache.files("key", build, lambda folder: (folder / "file").read_bytes()) == DATA
    with pytest.raises(FileNotFoundError, match="never there"):
        cache.files("key", build, lambda folder: (folder / "never there").read_bytes())


def test_the_least_recently_used_is_dropped(tmp_path):
    cache, built = Cache(tmp_path, 250_000), {key: [] for key in "abc"}
    for key in "abacab":
        time.sleep(0.02)
        read_file(cache, key, bytes(100_000), built[key])
    assert {key: len(times) for key, times in built.items()} == {"a": 1, "b": 2, "c": 1}


def test_a_full_disk_evicts_and_is_named_if_that_does_not_help(tmp_path):
    cache = Cache(tmp_path, 10**9)

    def on_a_small_disk(key, size):
        def build(new):
            if size + sum(file.stat().st_size for file in files_in(tmp_path)) > 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            (new / "file").write_bytes(bytes(size))

        return cache.files(key, build, lambda folder: (folder / "file").stat().st_size)

    assert on_a_small_disk("old", 3000) == on_a_small_disk("new", 3000) == 3000
    with pytest.raises(DiskError, match=f"{tmp_path}, is too full"):
        on_a_small_disk("huge", 6000)


def test_images_are_right_without_any_cache_and_when_it_is_truncated_under_them(tmp_path, toy_data):
    dataset, transform = load_dataset(toy_data, Cache(tmp_path / "packs", 10**9)), Transform((3, 16, 16), (16, 16))
    rows = np.array([5, 0, 5, 77])
    expected = np.stack([transform(dataset.picture(row)) for row in rows])
    (tmp_path / "unusable").touch()
    assert (Decoded(dataset, transform, Cache(tmp_path / "unusable", 10**9))[rows] == expected).all()
    decoded = Decoded(dataset, transform, Cache(tmp_path / "cache", 10**9))
    for _ in range(2):
        assert (decoded[rows] == expected).all()
        os.truncate(*files_in(tmp_path / "cache"), 0)
    os.truncate(next(tmp_path.rglob("pack")), 10)
    with pytest.raises(DiskError, match="overwritten"):
        decoded[rows]
