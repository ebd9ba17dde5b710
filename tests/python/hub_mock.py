"""As much of the Hugging Face Hub as huggingface_hub needs to download, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIGNATURE = "signature-of-a-download"
TOKEN = "hf_the_right_token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (model, revision or commit) -> commit, files
        self.gated = set()
        self.requests = 0
        self.sent = []  # each download of a shard: its name, and its first byte
        self.cuts = {}  # a shard's name -> after how many bytes its next download breaks off
        self.refused = set()  # shards whose download fails
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, model, files, revision="main"):
        commit = hashlib.sha1(f"{model}@{revision}".encode()).hexdigest()
        self.commits[model, revision] = self.commits[model, commit] = commit, files

    def take_shards(self):
        """The names of those that were sent since the last call."""
        sent, self.sent = self.sent, []
        return sorted(name for name, _ in sent)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?/?(.*)"
        model, action, revision, name = re.fullmatch(route, path).groups()
        if (model, "main") not in hub.commits:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (model, revision or "main") not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.commits[model, revision or "main"]
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if action == "signed":
            return self.send_file(name, files[name])
        if action != "resolve":
            return self.reply(200, json.dumps({"id": model, "sha": commit}).encode())
        if model in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {
            "Location": f"{hub.url}/{model}/signed/{commit}/{name}?Signature={SIGNATURE}",
            "X-Repo-Commit": commit,
            "X-Linked-Etag": _digest(files[name]),
            "X-Linked-Size": len(files[name]),
        }
        return self.reply(302, headers=headers)

    do_HEAD = do_GET

    def send_file(self, name, data):
        hub = self.server
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        if self.command == "HEAD":
            commit = self.path.split("/")[4]
            return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": _digest(data)})
        if name in hub.refused:
            return self.reply(403)
        if name.endswith(".safetensors"):
            hub.sent.append((name, start))
        return self.reply(206 if start else 200, data[start:], headers, hub.cuts.pop(name, None))


def _digest(data):
    return hashlib.sha1(data).hexdigest()
