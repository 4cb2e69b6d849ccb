"""The part of the Hugging Face hub's HTTP interface that its client reads from, served on loopback."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

from mindspeed_rl_port.data import hub
from tests.support.tiny import Probe

_API = re.compile(r"/api/(?:model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
LONGEST_STALL_S = 20  # then it hangs up, so that a client with no time limit fails its test


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = {}, {}
        self.requests = []  # (action, revision, file)
        self.gated = set()
        self.announced = None  # a commit that the API names in place of the one that it serves
        self.stalls = False
        self.waited_out = False  # whether a client outlasted a stall
        self.closing = threading.Event()

    def push(self, name, files, ref="main"):
        """`files` is a folder, or contents by name. Returns the commit."""
        if not isinstance(files, dict):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        commit = hashlib.sha1(f"{name} {len(self.commits)} {files}".encode()).hexdigest()
        self.commits[commit] = {file: c.encode() if isinstance(c, str) else c for file, c in files.items()}
        self.refs.setdefault(name, {}).update({ref: commit, commit: commit})
        return commit

    def asked(self, action):
        return [(revision, file) for kind, revision, file in self.requests if kind == action]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self._send(404)
        name, action, revision, file = (unquote(part or "") for part in (*match.groups(), "")[:4])
        server.requests.append((action or "revision", revision or "main", file))
        if server.stalls:
            server.waited_out |= not server.closing.wait(LONGEST_STALL_S)
            return None
        if name not in server.refs:
            return self._send(401, X_Error_Code="RepoNotFound")
        if not (commit := server.refs[name].get(revision or "main")):
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = server.commits[commit]
        digests = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": digests[f]} for f in files]
            return self._send(200, json.dumps(tree).encode())
        if action != "resolve":
            return self._send(200, json.dumps({"id": name, "sha": server.announced or commit}).encode())
        if name in server.gated:
            return self._send(401, X_Error_Code="GatedRepo", X_Error_Message=f"{name} is restricted.")
        if file not in files:
            return self._send(404, X_Error_Code="EntryNotFound")
        return self._send(200, files[file], X_Repo_Commit=commit, ETag=f'"{digests[file]}"')

    do_HEAD = do_GET

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _use_environment(assign):
    """The client has read its variables long ago, on import."""
    address = os.environ["HF_ENDPOINT"]
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": os.environ["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_ETAG_TIMEOUT": 3 * LONGEST_STALL_S,
    }.items():
        assign(constants, name, value)
    assign(hf_api.api, "endpoint", address)


class RankWithItsOwnCache(Probe):
    """The only worker to use with a hub id: any other would ask the real hub."""

    def __init__(self, *arguments, **named):
        os.environ["HF_HUB_CACHE"] += " of the ranks"
        _use_environment(setattr)
        super().__init__(*arguments, **named)


@contextmanager
def mock_hub(cache, monkeypatch):
    """Points this process at an empty hub and an empty cache."""
    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        use_cache(cache, monkeypatch)
        monkeypatch.setattr(hub, "_unanswered", {})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def stall(server, monkeypatch):
    """From now on the hub takes connections and never answers."""
    server.stalls = True
    server.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)


def use_cache(cache, monkeypatch):
    """As on a node that does not share the first one's."""
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    _use_environment(monkeypatch.setattr)
