from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from swin_det.errors import InputError
from swin_det.weights.sources import local_file
from tests.oracles import HUB_TINY


class Files(BaseHTTPRequestHandler):
    """Each file holds a pickle's first byte and its own path, unless the server has a `reply`."""

    def do_GET(self):
        self.server.requests.append(self.path)
        body = getattr(self.server, "reply", b"\x80" + self.path.encode())
        self.send_response(404 if "gone" in self.path else 200)
        self.send_header("Content-Type", "text/html" if "page" in self.path else "application/zip")
        self.send_header("Content-Length", len(body) + 9 * ("cut" in self.path))
        self.end_headers()
        self.wfile.write(body)
        if "stalled" in self.path:
            self.rfile.read(1)  # until the client hangs up


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_url_is_fetched_once(server):
    paths = ["/a/model.safetensors?download=1", "/b/model.safetensors"]
    files = [local_file(server.url + path) for path in paths * 2]
    assert [(file.read_bytes()[1:].decode(), file.suffix) for file in files] == [
        (p, ".safetensors") for p in paths * 2
    ]
    assert server.requests == paths


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone", "404"),
        ("cut", "9 more expected"),
        ("cut-stalled", "timed out"),
        ("page", "web page"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(name, cause, server, tmp_path, monkeypatch):
    if "stalled" in name:
        monkeypatch.setattr("swin_det.weights.downloads._TIMEOUT_SECONDS", 0.5)
    with pytest.raises(InputError, match=f"{cause}.*local copy"):
        local_file(f"{server.url}/{name}.pth")
    assert not list(tmp_path.rglob("*.pth"))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "empty"),
        (b'{"error": "quota"}', "starts with.*quota"),
        (b"Not found", "starts with.*Not found"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(90), "cut short"),
    ],
)
def test_a_bad_reply_does_not_outlast_the_servers_fault(reply, cause, server):
    server.reply, url = reply, f"{server.url}/a.pth"
    with pytest.raises(InputError, match=cause):
        local_file(url)
    del server.reply
    file = local_file(url)
    assert file.read_bytes() == b"\x80/a.pth"
    file.write_bytes(reply)  # as earlier releases kept it
    assert local_file(url).read_bytes() == b"\x80/a.pth"


def test_a_folder_must_leave_no_doubt(tmp_path):
    with pytest.raises(InputError, match="no weight file"):
        local_file(str(tmp_path))
    (tmp_path / "best.pth").touch()
    assert local_file(str(tmp_path)) == tmp_path / "best.pth"
    (tmp_path / "last.pth").touch()
    with pytest.raises(InputError, match=r"best\.pth, last\.pth"):
        local_file(str(tmp_path))


def test_a_named_file_on_the_hub():
    assert local_file(f"hf://{HUB_TINY}/model.safetensors") == local_file(f"hf://{HUB_TINY}")


def test_an_unreachable_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=f"(?s){HUB_TINY}.*local copy"):
        local_file(f"hf://{HUB_TINY}")
