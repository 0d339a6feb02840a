import io
import tarfile
import zipfile
from base64 import b64encode
from http.server import BaseHTTPRequestHandler

import pytest

from harness import http_site
from headrace.contracts.errors import ConfigError, NoModelError
from headrace.sources import archives
from headrace.sources.locations import fetch, fetch_folder


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path / "deep/downloads"))


def a_tar(folder, *members):
    """Each member is a name, and its bytes or the fields of its header."""
    with tarfile.open(folder / "m.tar.gz", "w:gz") as tar:
        for name, body in members:
            header = tarfile.TarInfo(name)
            for field, value in ({"size": len(body)} if isinstance(body, bytes) else body).items():
                setattr(header, field, value)
            tar.addfile(header, io.BytesIO(body) if isinstance(body, bytes) else None)
    return str(folder / "m.tar.gz")


def a_zip(folder, *members):
    with zipfile.ZipFile(folder / "m.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, body in members:
            zipped.writestr(name, body)
    return str(folder / "m.zip")


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


@pytest.mark.parametrize(
    ("make", "members"),
    [
        (a_tar, [("../../../../escaped", b"x")]),
        (a_tar, [("{root}/escaped", b"x")]),
        (a_tar, [("a", link("{root}")), ("a/escaped", b"x")]),
        (a_tar, [("a", link(".")), ("a/b", link("..")), ("a/b/escaped", b"x")]),
        (a_tar, [("a", link("../../../../m.tar.gz", tarfile.LNKTYPE))]),
        (a_tar, [("a", {"type": tarfile.FIFOTYPE})]),
        (a_zip, [("../../../../escaped", b"x")]),
        (a_zip, [("..\\..\\..\\..\\escaped", b"x")]),
        (a_zip, [("{root}/escaped", b"x")]),
    ],
)
def test_nothing_is_written_outside_the_folder(tmp_path, make, members):
    placed = eval(repr(members).replace("{root}", str(tmp_path)))
    with pytest.raises(ConfigError, match="cannot be unpacked"):
        fetch_folder(make(tmp_path, *placed))
    assert {path.name for path in tmp_path.rglob("*") if not path.is_dir()} <= {"m.tar.gz", "m.zip", "lock"}


def test_a_zip_that_unpacks_past_the_stated_size_is_refused_before_it_is_written(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as zipped:
        zipped.writestr("weights", b"")
        zipped.filelist[0].file_size = archives.ALWAYS_ALLOWED_BYTES + 1
    with pytest.raises(ConfigError, match="limit of 100000 files or 1024 MiB"):
        fetch_folder(str(tmp_path / "m.zip"))


@pytest.mark.parametrize("make", [a_tar, a_zip])
@pytest.mark.parametrize(("count", "size"), [(3, 400_000), (11, 0)])
def test_the_limits_count_all_members_together(tmp_path, monkeypatch, make, count, size):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    members = [(str(number), bytes(size)) for number in range(count)]
    assert len(list(fetch_folder(make(tmp_path, *members[1:])).iterdir())) == count - 1
    with pytest.raises(ConfigError, match="more than the limit"):
        fetch_folder(make(tmp_path, *members))


def test_wrapping_folders_a_macs_litter_and_an_inner_zip_are_seen_through(tmp_path):
    a_zip(tmp_path, ("top/code/model.py", b"a"), ("top/.DS_Store", b""), ("__MACOSX/top/._code", b""))
    outer = a_tar(tmp_path, ("./outer/m.zip", (tmp_path / "m.zip").read_bytes()))
    assert [path.name for path in fetch_folder(outer).iterdir()] == ["model.py"]


def test_a_link_within_the_archive_gives_its_file(tmp_path):
    folder = fetch_folder(a_tar(tmp_path, ("now/config.json", link("../blobs/1")), ("blobs/1", b"{}")))
    assert (folder / "now/config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("make", [a_tar, a_zip])
def test_a_cut_archive_is_refused_and_a_changed_one_unpacked_again(tmp_path, make):
    file = tmp_path / make(tmp_path, ("a", bytes(range(256)) * 4000), ("b", b"1"))
    assert (fetch_folder(str(file)) / "b").read_bytes() == b"1"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(ConfigError, match="not a whole zip or tar"):
        fetch_folder(str(file))


class Site(BaseHTTPRequestHandler):
    """Needs a password. /moved redirects to /file, and /cut sends less than it announces."""

    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        is_known = self.headers["Authorization"] == f"Basic {b64encode(b'ada:hush').decode()}"
        self.send_response({"moved": 302, "file": 200, "cut": 200}.get(name, 404) if is_known else 401)
        self.send_header("Location", "/file")
        self.send_header("Content-Length", "99" if name == "cut" else "4")
        self.end_headers()
        self.wfile.write(b"text")


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http_site(Site) as url:
        yield url.replace("//", "//ada:hush@")


def test_a_download_sends_the_urls_password_follows_a_redirect_and_logs_no_secret(site, caplog):
    caplog.set_level("INFO")
    assert fetch(f"{site}/moved?signature=hush").read_text() == "text"
    assert "hush" not in caplog.text


def test_a_download_goes_through_the_proxy(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.replace("ada:hush@", ""))
    monkeypatch.setenv("no_proxy", "elsewhere.invalid")
    assert fetch("http://ada:hush@models.invalid/file").read_text() == "text"


@pytest.mark.parametrize(("name", "kind"), [("absent", NoModelError), ("cut", ConfigError)])
def test_a_failed_download_is_reported_without_its_secrets(site, name, kind):
    with pytest.raises(kind, match="cannot be downloaded") as caught:
        fetch(f"{site}/{name}?signature=hush")
    assert "hush" not in str(caught.value)
