"""Enough of the Hub, on loopback, for the real client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import yaml


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.commits, self.downloads = {}, {}, []
        self.may_create, self.rate_limited, self.before_commit = True, None, lambda: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def commit(self, repo, files, deleted=()):
        history = self.commits.setdefault(repo, {})
        sha = hashlib.sha1(f"{repo}{len(history)}".encode()).hexdigest()
        before = self.files(repo) if history else {}
        history[sha] = {name: content for name, content in before.items() if name not in deleted} | files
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
        if self.path == "/api/validate-yaml":
            metadata = yaml.safe_load(json.loads(body)["content"].split("---\n")[1])
            types = [
                result["dataset"]["type"] for model in metadata.get("model-index", []) for result in model["results"]
            ]
            wrong = [kind for kind in types if not re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", kind, re.ASCII)]
            return self.reply(
                {"errors": [{"message": f"dataset.type {kind}"} for kind in wrong]}, 400 if wrong else 200
            )
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            if not hub.may_create:
                return self.reply({"error": "You don't have the rights to create a model"}, 403)
            if repo in hub.commits:
                return self.reply({"error": "You already created this model repo", "url": f"{hub.url}/{repo}"}, 409)
            hub.private[repo] = request.get("visibility") == "private"
            hub.commit(repo, {".gitattributes": b""})
            return self.reply({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.reply({"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]})
        if "/commit/" in self.path:
            header, *lines = map(json.loads, body.splitlines())
            hub.before_commit()
            if header["value"].get("parentCommit", hub.sha(repo)) != hub.sha(repo):
                return self.reply({"error": "A commit has happened since. Please refresh and try again."}, 412)
            added, deleted = (
                [line["value"] for line in lines if line["key"] == key] for key in ("file", "deletedFile")
            )
            files = {file["path"]: base64.b64decode(file["content"]) for file in added}
            sha = hub.commit(repo, files, [file["path"] for file in deleted])
            return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "commitOid": sha})
        return self.reply({})

    def do_GET(self):
        hub, pattern = self.server, r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if hub.rate_limited and re.match(hub.rate_limited, f"{self.command} {self.path}"):
            return self.reply({"error": "Too many requests"}, 429)
        if self.path == "/api/whoami-v2":
            return self.reply({"name": "me"})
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
