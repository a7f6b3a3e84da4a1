"""Enough of the Hub, on loopback, for the real client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.commits, self.downloads = {}, {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, files):
        history = self.commits.setdefault(repo, {})
        sha = hashlib.sha1(f"{repo}{len(history)}".encode()).hexdigest()
        history[sha] = (self.files(repo) if history else {}) | files
        return sha

    def sha(self, repo, revision="main"):
        return list(self.commits[repo])[-1] if revision == "main" else revision

    def files(self, repo, revision="main"):
        return self.commits[repo][self.sha(repo, revision)]

    def environment(self, cache):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(cache),
            "HF_TOKEN": "hf_secret",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        repo = "/".join(self.path.split("/")[3:5])
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            if repo in hub.commits:
                return self.reply({"error": "You already created this model repo"}, 409)
            hub.private[repo] = request.get("visibility") == "private"
            hub.commit(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.reply({"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]})
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            sha = hub.commit(repo, {file["path"]: base64.b64decode(file["content"]) for file in files})
            return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "commitOid": sha})
        return self.reply({})

    def do_GET(self):
        hub, pattern = self.server, r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        if not match or match[1] not in hub.commits:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        repo, kind, name = match[1], match[2], match[4]
        sha = hub.sha(repo, match[3] or "main")
        files = hub.files(repo, sha)
        if kind == "tree":
            entries = [
                {"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for p, c in files.items()
            ]
            return self.reply([entry for entry in entries if entry["path"].startswith(name)])
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.reply({"id": repo, "sha": sha, "private": hub.private[repo], "siblings": siblings})
        if name not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{name}")
        return self.reply(
            files[name], 200, {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"', "X-Repo-Commit": sha}
        )

    def do_HEAD(self):
        self.do_GET()

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
