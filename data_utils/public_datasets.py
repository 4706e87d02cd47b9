"""Fetching and unpacking public data sets."""

import hashlib
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO

from tqdm import tqdm

from data_utils.errors import UserError
from data_utils.io.atomic import atomic_folder
from data_utils.io.files import MB

MAX_BYTES = 4096 * MB  # of an archive and of its content; VOC 2012, the largest, is half that
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class PublicDataset:
    archives: Mapping[str, str | None]  # URL -> MD5, where one is published
    inside: str  # the data set's folder in the archives
    folder: str  # and below --output-dir
    credit: str


_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_VOC_CREDIT = "The PASCAL Visual Object Classes challenge, by Everingham et al.; the photos are under Flickr's terms."
SOURCES = {
    "voc2007": PublicDataset(
        {
            f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar": "c52e279531787c972589f7e41ab4ae64",
            f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar": "b6e924de25625d8de591ea690078ad9f",
        },
        inside="VOCdevkit/VOC2007",
        folder="VOCdevkit/VOC2007",
        credit=_VOC_CREDIT,
    ),
    "voc2012": PublicDataset(
        {f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar": "6cd6e144f989b92b3379bac3b3de84fd"},
        inside="VOCdevkit/VOC2012",
        folder="VOCdevkit/VOC2012",
        credit=_VOC_CREDIT,
    ),
    "bccd": PublicDataset(
        {"https://github.com/Shenggan/BCCD_Dataset/archive/refs/heads/master.tar.gz": None},
        inside="BCCD_Dataset-master/BCCD",
        folder="bccd",
        credit="BCCD, from github.com/Shenggan/BCCD_Dataset (MIT licence); labels by cosmicad and akshaylamba.",
    ),
}


def download(source: PublicDataset, output_dir: Path) -> Path:
    """Fetch a data set and return its folder, which appears only once it is complete."""
    folder = output_dir / source.folder
    if folder.exists():
        raise UserError(f"{folder} exists already, and is never overwritten. Use it, or choose another --output-dir.")
    with atomic_folder(folder) as partial:
        for url, md5 in source.archives.items():
            with tempfile.TemporaryFile(dir=partial) as archive:  # on the disk that has room for the data
                _fetch(url, md5, archive)
                archive.seek(0)
                _unpack(url, archive, source.inside, partial)
    return folder


def _fetch(url: str, md5: str | None, file: IO[bytes]) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            expected = response.length
            with tqdm(desc=url.rpartition("/")[2], total=expected, unit="B", unit_scale=True, mininterval=1) as bar:
                while chunk := response.read(MB):
                    file.write(chunk)
                    digest.update(chunk)
                    bar.update(len(chunk))
                    if max(file.tell(), expected or 0) > MAX_BYTES:
                        raise UserError(f"{url} is larger than {MAX_BYTES // MB:,} MB, so it is not the data set.")
    except (OSError, HTTPException) as error:
        raise UserError(f"Could not download {url}: {error}. Try again, or fetch and unpack it yourself.") from error
    if expected is not None and file.tell() < expected:
        raise UserError(f"The download of {url} broke off after {file.tell():,} of {expected:,} bytes. Try again.")
    if md5 and digest.hexdigest() != md5:
        raise UserError(f"{url} has the checksum {digest.hexdigest()}, not the published {md5}. Try again.")


def _unpack(url: str, archive: IO[bytes], inside: str, folder: Path) -> None:
    """Copy out the plain files below `inside`. Links, devices, owners and permissions are never recreated.

    tarfile's own "data" filter is missing from supported Pythons, such as Debian 12's 3.11.2.
    """
    total = files = 0
    try:
        with tarfile.open(fileobj=archive) as tar:
            for member in tqdm(tar, desc="Unpacking", unit="file", delay=2, leave=False, disable=None):
                if (total := total + member.size) > MAX_BYTES:
                    raise UserError(f"{url} unpacks to more than {MAX_BYTES // MB:,} MB, so it is not the data set.")
                if member.isdir() or not member.name.startswith(f"{inside}/"):
                    continue
                target = folder / member.name.removeprefix(f"{inside}/")
                if not member.isfile() or not target.resolve().is_relative_to(folder.resolve()):
                    raise UserError(f"{url} holds {member.name!r}, a link or a path out of its folder.")
                target.parent.mkdir(parents=True, exist_ok=True)
                content = tar.extractfile(member)
                assert content is not None
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
                files += 1
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"{url} is not a whole archive. Try again, or fetch and unpack it yourself.") from error
    if not files:
        raise UserError(f"{url} has no folder {inside}; the data set may have moved.")
