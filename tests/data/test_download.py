import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from data_samples import CAT, read, voc

from data_utils import public_datasets as downloading
from data_utils.errors import UserError
from faster_rcnn.commands import download

INSIDE = "VOCdevkit/VOC2007"


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Runs the command against a loopback server that has these archives."""
    served = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, length = served[self.path]
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", length or len(body))
            self.end_headers()
            self.wfile.write(body)

    def run(*bodies, md5=None, length=None):
        served.update({f"/{n}.tar": (body, length) for n, body in enumerate(bodies)})
        urls = {f"http://127.0.0.1:{server.server_port}{path}": md5 for path in served}
        monkeypatch.setitem(downloading.SOURCES, "voc2007", downloading.PublicDataset(urls, INSIDE, INSIDE, "credit"))
        download.run(download.Settings(name="voc2007", output_dir=tmp_path / "out"))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


def archive(folder=None, member=None, link=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        if folder:
            tar.add(folder, INSIDE)
        if member:
            info = tarfile.TarInfo(member)
            if link:
                info.type, info.linkname = tarfile.SYMTYPE, link
            tar.addfile(info)
    return buffer.getvalue()


def test_archives_merge_into_a_data_set_that_is_never_overwritten(tmp_path, fetch):
    bodies = [archive(voc(tmp_path / name, {name: [name]}, **{name: [CAT]})) for name in ("train", "test")]
    fetch(*bodies)
    assert read(tmp_path / "out") == {"train": {"train": [CAT]}, "test": {"test": [CAT]}}
    with pytest.raises(UserError, match="exists already"):
        fetch(*bodies)


def test_failures_leave_nothing_and_a_retry_works(tmp_path, fetch):
    good = archive(voc(tmp_path / "data", a=[CAT]))
    for body, options, cause in [
        (good, {"md5": "0" * 32}, "checksum"),
        (good[:500], {"length": len(good)}, "broke off"),
        (good[:2000], {}, "not a whole archive"),
        (b"<html>Sign in</html>", {}, "not a whole archive"),
        (b"", {}, "404"),
        (good, {"length": downloading.MAX_BYTES + 1}, "larger than"),
        (archive(member="other/a.txt"), {}, "has no folder"),
        (archive(tmp_path / "data", f"{INSIDE}/../escaped.txt"), {}, "out of its folder"),
        (archive(tmp_path / "data", f"{INSIDE}/link", link=str(tmp_path / "data")), {}, "a link"),
    ]:
        with pytest.raises(UserError, match=cause):
            fetch(body, **options)
        assert list((tmp_path / "out/VOCdevkit").iterdir()) == []
    fetch(good, md5=hashlib.md5(good).hexdigest())
    assert read(tmp_path / "out") == {"all": {"a": [CAT]}}


def test_an_interruption_leaves_nothing(tmp_path, fetch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    body = archive(voc(tmp_path / "data", a=[CAT]))
    monkeypatch.setattr(downloading.shutil, "copyfileobj", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fetch(body)
    assert list((tmp_path / "out/VOCdevkit").iterdir()) == []
