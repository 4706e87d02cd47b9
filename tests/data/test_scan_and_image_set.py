import os
import pickle
import shutil
import threading

import pytest
from data_samples import CAT, DOG, load, photo, put, read, voc, xml

from data_utils.errors import BadFile
from data_utils.image_set import ImageSet
from data_utils.io import scan as scanning


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


def settle(root, time=1_000_000_000):
    for path in root.rglob("*"):
        os.utime(path, (time, time))


def test_only_changed_and_bad_files_are_read_again(tmp_path, cache):
    calls = []

    def reader(path):
        calls.append(path.name)
        if path.name == "bad":
            raise BadFile(path, "no good")
        return path.read_text()

    names = [put(tmp_path / "data" / name, "old").name for name in ("a", "b", "bad")]
    settle(tmp_path / "data")
    scanning.scan(tmp_path / "data", names, reader)
    for text in ("new", "NEW"):  # the same size, within one tick of the clock
        calls.clear()
        put(tmp_path / "data/b", text)
        results = scanning.scan(tmp_path / "data", names, reader)
        assert (calls, results["a"], results["b"], results["bad"].cause) == (["b", "bad"], "old", text, "no good")


def test_files_are_read_side_by_side(tmp_path, cache):
    both = threading.Barrier(2, timeout=10)
    assert set(scanning.scan(tmp_path, "ab", lambda path: both.wait(), threads=2).values()) == {0, 1}


def test_the_cache_never_changes_the_result(tmp_path, cache):
    data = voc(tmp_path / "data", a=[CAT])
    settle(data)
    assert read(data) == read(data) == {"all": {"a": [CAT]}}
    put(data / "Annotations/a.xml", xml(DOG))
    settle(data, 1_000_000_001)
    expected = {"all": {"a": [DOG]}}
    assert read(data) == expected
    files = [*cache.rglob("*.jsonl")]
    assert len(files) == 2
    for file in files:
        put(file, file.read_bytes()[:20])
    assert read(data) == expected
    shutil.rmtree(cache)
    put(cache, "a file, so that nothing can be written below it")
    assert read(data) == expected


@pytest.mark.posix
def test_links_are_followed_but_not_in_circles(tmp_path):
    data = voc(tmp_path / "data", a=[CAT])
    (data / "JPEGImages").rename(tmp_path / "elsewhere")
    (data / "JPEGImages").symlink_to(tmp_path / "elsewhere")
    (data / "Annotations/up").symlink_to(tmp_path)
    assert read(data) == {"all": {"a": [CAT]}}


def test_image_set(tmp_path):
    images = load(voc(tmp_path, a=[CAT, DOG], b=[], c=[DOG])).splits["all"]
    assert (images.sizes.tolist(), [image.id for image in images]) == ([[80, 60]] * 3, [1, 2, 3])
    assert (images[1].boxes.shape, images[-1].labels.tolist(), len(images[1:])) == ((0, 4), [2], 2)
    assert [image.path.stem for image in images.subset([2, 0])] == ["c", "a"]
    images[0].boxes[:] = 0
    assert images[0].boxes[0].tolist() == list(CAT[1:])
    assert pickle.loads(pickle.dumps(images)).fingerprint() == ImageSet.of(images).fingerprint() == images.fingerprint()
    assert len(ImageSet.of([])) == len(images.subset([])) == 0


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    def fingerprint(root):
        return load(root).splits["all"].fingerprint()

    original = fingerprint(voc(tmp_path / "one", a=[CAT]))
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert fingerprint(copy) == original
    photo(copy / "JPEGImages/a.jpg")
    put(tmp_path / "one/Annotations/a.xml", xml(("cat", 8, 6, 41, 30)))
    assert len({original, fingerprint(copy), fingerprint(tmp_path / "one")}) == 3
