"""Named datasets, from a TLS server on loopback."""

import hashlib
import io
import pickle
import ssl
import subprocess
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from scipy.sparse import csr_array
from tests.faults.standin import listening, reply
from tests.shared.test_array_files import TU
from torch_geometric import datasets

from gmlaas import GmlaasError
from gmlaas_shared.datasets import downloads, load_dataset, named

PYG = {"Cora": "Planetoid", "CiteSeer": "Planetoid", "PubMed": "Planetoid", "Actor": "Actor"}
PYG |= dict.fromkeys(["Texas", "Cornell", "Wisconsin"], "WebKB")
MUTAG = {f"MUTAG_{kind}.txt": text.encode() for kind, text in TU.items()}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    return pem


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GMLAAS_DATA", str(tmp_path / "root"))
    return tmp_path / "root"


@pytest.fixture
def site(certificate, root, monkeypatch):
    """A trusted server in place of every real one. `site.files` has its replies, by file name."""
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
    files = {}
    with listening(lambda request: files.get(Path(request.path).name, reply(b"", 404)), tls=tls) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(named, "TU_URL", server.url)
        monkeypatch.setattr(named, "ARXIV_URL", f"{server.url}/arxiv.zip")
        for loader in ("Planetoid", "Amazon", "WebKB", "Actor"):
            monkeypatch.setattr(getattr(datasets, loader), "url", server.url)
        server.files = files
        yield server


def kept(root):
    return [path for path in root.rglob("*") if path.suffix != ".lock"]


def zipped(folder, members):
    with ZipFile(blob := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{folder}/{name}", content)
    return blob.getvalue()


def amazon():
    arrays = {"labels": np.arange(20) % 2}
    for name in ("attr", "adj"):
        matrix = csr_array(np.eye(20, k=1))
        arrays |= {f"{name}_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}
    np.savez(blob := io.BytesIO(), **arrays)
    return blob.getvalue()


@pytest.mark.parametrize("name", ["Cora", "Photo", "Texas", "Actor", "ogbn-arxiv", "MUTAG"])
def test_an_unknown_certificate_is_refused(site, root, monkeypatch, name):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(GmlaasError, match="certificate verify failed"):
        load_dataset(name)
    assert not site.requests and not kept(root)


def test_a_redirect_is_followed_unless_it_leaves_https(site, root):
    site.files["photo"] = reply(amazon())
    with listening(lambda request: reply(amazon())) as plain:
        site.files["amazon_electronics_photo.npz"] = reply(b"", 302, Location=f"{plain.url}/photo")
        with pytest.raises(GmlaasError, match="is not HTTPS"):
            load_dataset("Photo")
    assert not plain.requests and not kept(root)
    site.files["amazon_electronics_photo.npz"] = reply(b"", 302, Location="/photo")
    assert load_dataset("Photo").x.shape == (20, 20)


@pytest.mark.parametrize(
    "broken",
    [
        [reply(amazon())[0][:-50]],
        [b"HTTP/1.1 200 OK\r\n\r\n" + amazon()[:-50]],
        reply(b"<html>"),
        reply(b"", 500),
    ],
    ids=["cut short", "cut short without a length", "a page", "an error"],
)
def test_a_broken_download_leaves_nothing(site, root, broken):
    site.files["amazon_electronics_photo.npz"] = broken
    with pytest.raises(GmlaasError, match="cannot load or download Photo"):
        load_dataset("Photo")
    assert not kept(root)


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_forged_pickle_is_never_loaded(site, root, tmp_path):
    forged = pickle.dumps(Touch(tmp_path / "ran"))
    folder, urls = named._raw_files("Planetoid", "Cora", site.url)
    site.files.update(dict.fromkeys(urls, reply(forged)))
    with pytest.raises(GmlaasError, match="fails its checksum, so nothing was kept"):
        load_dataset("Cora")
    assert not kept(root)
    (root / folder).mkdir(parents=True)
    for name in urls:
        (root / folder / name).write_bytes(forged)
    with pytest.raises(GmlaasError, match="fails its checksum; delete it"):
        load_dataset("Cora")
    assert not (tmp_path / "ran").exists()


def test_an_archive_gives_only_members_that_match_their_checksums(site, root, monkeypatch):
    sums = {f"MUTAG/raw/{name}": hashlib.sha256(content).hexdigest() for name, content in MUTAG.items()}
    monkeypatch.setattr(downloads, "checksums", lambda: sums)
    site.files["MUTAG.zip"] = reply(zipped("MUTAG", MUTAG | {"MUTAG_graph_labels.txt": b"0\n1\n0\n"}))
    with pytest.raises(GmlaasError, match=r"MUTAG_graph_labels\.txt from .* fails its checksum"):
        load_dataset("MUTAG")
    assert not kept(root)
    site.files["MUTAG.zip"] = reply(zipped("MUTAG", MUTAG | {"dataset.toml": b""}))
    assert load_dataset("MUTAG").y.tolist() == [2, 0, 1]
    assert {path.name for path in (root / "MUTAG/raw").iterdir()} == set(MUTAG)


def test_an_archive_without_checksums_is_unpacked(site):
    members = {name.replace("MUTAG", "COLLAB"): content for name, content in MUTAG.items()}
    site.files["COLLAB.zip"] = reply(zipped("COLLAB", members))
    assert load_dataset("COLLAB").y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(("name", "loader"), PYG.items())
def test_every_file_that_pyg_needs_has_a_checksum(name, loader):
    """PyG would download any other by itself."""
    source = object.__new__(getattr(datasets, loader))
    source.name = name.lower() if loader == "WebKB" else name
    folder, urls = named._raw_files(loader, name, "")
    assert set(urls) == set(source.raw_file_names)
    assert {f"{folder}/{file}" for file in urls} <= set(downloads.checksums())


@pytest.fixture(scope="module")
def real_root():
    return named.data_root()


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "rows"), [("Cora", 2708), ("Texas", 183), ("MUTAG", 188)])
def test_the_published_files_are_accepted(real_root, site, root, name, rows):
    raw = real_root / name.replace("Texas", "texas") / "raw"
    files = {file.name: file.read_bytes() for file in raw.iterdir()}
    site.files.update({file: reply(content) for file, content in files.items()})
    site.files[f"{name}.zip"] = reply(zipped(name, files))
    assert len(load_dataset(name).y) == rows
    site.requests.clear()
    assert len(load_dataset(name).y) == rows and not site.requests
