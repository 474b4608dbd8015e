"""The Hugging Face hub, on loopback: the routes, headers and error codes that huggingface_hub reads."""

import functools
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@functools.lru_cache(16)
def etag_of(content):
    return hashlib.sha256(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}  # the content of each file of each
        self.history = {}  # the same for each commit that a request has seen
        self.refusals = {}  # for a repository: a status, and maybe the hub's code for it
        self.token = None  # that lifts them
        self.requests = []  # each one's method, path and range
        self.stalls, self.stalled = None, threading.Event()  # a file that ends like this stops halfway
        self.hangs_up_after = None  # bytes of each download
        self.damages = False
        self.largest_response = float("inf")  # bytes; a larger one is refused, as by the hub's storage
        self.before_request = lambda method, path: None

    def commit_of(self, repository):
        files = self.repositories[repository]
        commit = hashlib.sha1(repr((repository, {name: etag_of(files[name]) for name in files})).encode()).hexdigest()
        self.history[commit] = dict(files)
        return commit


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
        hub.before_request(self.command, path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(?:tree|resolve)/(\w+)(?:/(.+))?", path)
        repository, revision, file = match.groups() if match else (None, None, None)
        if repository not in hub.repositories:
            return self.send(401, {"X-Error-Code": "RepoNotFound"})
        commit = revision.replace("main", hub.commit_of(repository))
        if (files := hub.history.get(commit)) is None:
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        if not file:  # a gated repository's files are listed all the same
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.send(200, {}, json.dumps(tree).encode())
        if repository in hub.refusals and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, code = hub.refusals[repository]
            return self.send(status, {"X-Error-Code": code} if code else {})
        if file not in files:
            return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        body = files[file][int(first) : int(last) + 1 if last else None]
        if self.command == "GET" and len(body) > hub.largest_response:
            return self.send(400, {})
        headers = {"ETag": f'"{etag_of(files[file])}"', "X-Repo-Commit": commit}
        return self.send(206 if self.headers["Range"] else 200, headers, body)

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
