"""The Hugging Face hub, on loopback: the routes, headers and error codes that huggingface_hub reads."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}  # the content of each file of each
        self.refusals = {}  # for a repository: a status, and maybe the hub's code for it
        self.token = None  # that lifts them
        self.requests = []  # each one's method, path and range
        self.stalls, self.stalled = None, threading.Event()  # a file that ends like this stops halfway
        self.hangs_up_after = None  # bytes of each download
        self.damages = False


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        hub, body = self.server, self.answer()
        if hub.stalls and self.path.endswith(hub.stalls):
            self.wfile.write(body[: len(body) // 2])
            hub.stalled.set()
            self.rfile.read()  # until the client hangs up
        elif "/resolve/" in self.path:
            self.wfile.write((body[::-1] if hub.damages else body)[: hub.hangs_up_after])
        else:
            self.wfile.write(body)

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers["Range"]))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(?:tree/main|resolve/\w+/(.+))", path)
        repository, file = match.groups() if match else (None, None)
        if repository not in hub.repositories:
            return self.send(401, {"X-Error-Code": "RepoNotFound"})
        files = hub.repositories[repository]
        if not file:  # a gated repository's files are listed all the same
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.send(200, {}, json.dumps(tree).encode())
        if repository in hub.refusals and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, code = hub.refusals[repository]
            return self.send(status, {"X-Error-Code": code} if code else {})
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        headers = {"ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"', "X-Repo-Commit": "0" * 40}
        return self.send(206 if start else 200, headers, files[file][start:])

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
