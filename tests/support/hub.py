"""A mirror of the Hugging Face Hub on this machine, with one repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest

NAME = "owner/model"


class Hub:
    def __init__(self, root):
        self.root, self.sent = root, {}  # the lengths of the bodies that were sent, by file

    def folder(self, revision):
        """Takes a branch or its commit."""
        commit = revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()
        (self.root / commit).mkdir(parents=True, exist_ok=True)
        return self.root / commit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        url = urlsplit(self.path)
        _, kind, revision, name = [*url.path.partition(NAME)[2].split("/", 3), "", "", ""][:4]
        folder = self.server.hub.folder(revision or "main")
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if kind == "tree":
            entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            body = json.dumps(entries).encode()
        elif kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": NAME, "sha": folder.name, "siblings": siblings}).encode()
        elif name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": folder.name})
        else:
            body = files[name]
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": folder.name}
        if name.endswith(".safetensors") and not self.headers["Host"].startswith("localhost"):
            # Large files are on another host, as on the Hub. But this mirror does not add their size.
            return self.reply(302, headers | {"Location": f"http://localhost:{self.server.server_port}{self.path}"})
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        if self.command == "GET":
            self.server.hub.sent.setdefault(name, []).append(len(body))
        self.reply(206 if span else 200, headers, body)

    do_GET = do_HEAD

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.hub, endpoint = Hub(folder / "repository"), f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": folder / "cache"}
        for key, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            patch.setattr(huggingface_hub.constants, key, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
