"""A stand-in for the Hugging Face Hub on loopback, serving one folder as owner/model."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL, COMMIT = "owner/model", "c0ffee" + "0" * 34
STALL = "stall"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.lists_sizes = self.honours_ranges = True
        self.faults = {}  # (method, part of the path) -> the next answers: STALL, or a status and its headers
        self.requests, self.closing = [], threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path, self.headers["Range"]))
        due = (answers for (method, part), answers in hub.faults.items() if method == self.command and part in path)
        if answers := next(filter(None, due), None):
            fault = answers.pop(0)
            return hub.closing.wait() if fault == STALL else self._send(*fault)
        if re.fullmatch(rf"/api/models/{MODEL}(/revision/(main|v1|{COMMIT}))?", path):
            files = [
                {"rfilename": f.relative_to(hub.folder).as_posix(), "size": f.stat().st_size * hub.lists_sizes}
                for f in hub.folder.rglob("*")
                if f.is_file()
            ]
            return self._send(200, {}, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": files}).encode())
        if not (found := re.fullmatch(rf"/{MODEL}/resolve/(?:main|v1|{COMMIT})/([\w./-]+)", path)):
            return self._send(404, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "No such repository."})
        content = (hub.folder / found[1]).read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        if hub.honours_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return self._send(206, headers, content[int(span[1]) : int(span[2]) + 1])
        return self._send(200, headers, content)

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # a reader of headers hangs up early
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass
