"""A stand-in for every download host and for the package index, on this machine's loopback address."""

import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from data import sources

PAGE = b"<!DOCTYPE html><html><title>Google Drive - Virus scan warning</title></html>"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = self.path[1:].replace("/", "://", 1)
        self.server.asked.append(address)
        reply = self.server.files.get(address)
        if reply is None:
            self.send_error(404)
        elif callable(reply):
            reply(self)
        else:
            self.send(reply, len(reply))

    def send(self, body, stated_length=None):
        self.send_response(200)
        if stated_length is not None:
            self.send_header("Content-Length", str(stated_length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def upstream(monkeypatch, tmp_path):
    """A fixture. `files` maps an upstream address to its bytes, or to a function that answers the request."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked, server.release = {}, [], threading.Event()
    server.local = lambda address: f"http://127.0.0.1:{server.server_port}/{address.replace('://', '/', 1)}"
    server.addresses = addresses = sources.urls
    server.wheels = tmp_path / "wheels"
    server.wheels.mkdir()

    monkeypatch.setattr(sources, "urls", lambda name: [server.local(address) for address in addresses(name)])
    for variable in (
        "GRAPH_OFFLINE",
        "GRAPH_MIRROR",
        *(name for name in os.environ if name.startswith("PIP_")),
    ):
        monkeypatch.delenv(variable, raising=False)
    pip = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": server.wheels.as_uri()}
    for variable, value in {"no_proxy": "127.0.0.1", **pip}.items():
        monkeypatch.setenv(variable, value)

    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    yield server
    server.release.set()
    server.shutdown()
    server.server_close()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        for name, content in files.items():
            bundle.writestr(name, content)
    return buffer.getvalue()


def saved(save, *arguments, **options):
    """The bytes that `save(file, ...)` writes."""
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def place(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
