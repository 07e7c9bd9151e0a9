"""Just enough of the Hub, on loopback, for the real client to push to and load from."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_dummy"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.private, self.blobs = {}, {}, {}, {}
        self.refuses_commits, self.auth, self.failures, self.branches = False, {}, {}, {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def environment(self, home):
        names = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN}
        return names | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}

    def add(self, repo, folder, inside=""):
        files = {inside + file.name: file.read_bytes() for file in folder.iterdir()}
        self.repos[repo] = self.repos.get(repo, {}) | files
        self.commits[repo], self.private[repo] = self.commits.get(repo, 0) + 1, False

    def revision(self, repo):
        return hashlib.sha1(f"{repo} {self.commits[repo]}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def fails(self):
        """`failures` leads from a part of a path to the status to answer with."""
        for part, status in self.server.failures.items():
            if part in self.path:
                self.reply({"error": "The reason that the Hub gives"}, status, Content_Type="application/json")
                return True
        return False

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        if self.fails():
            return None
        if path == "/api/whoami-v2":
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
            return self.reply({"name": "user", "auth": hub.auth}, 200 if is_known else 401)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|resolve|revision)/([^/]+)/?(.*))?", path)
        if not found or found[1] not in hub.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        repo, kind, asked, name = found.groups()
        # A branch is the files of another repository here.
        held = {"main": repo, None: repo} | hub.branches
        if (holder := (held | {hub.revision(other): other for other in held.values()}).get(asked)) is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        files, revision = hub.repos[holder], hub.revision(holder)
        if kind == "resolve" and name in files:
            return self.reply(files[name], X_Repo_Commit=revision, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        if kind == "tree" and not name:
            entries = [(file, len(data), hashlib.sha1(data).hexdigest()) for file, data in files.items()]
            return self.reply([{"type": "file", "path": file, "size": size, "oid": oid} for file, size, oid in entries])
        if kind in (None, "revision"):
            siblings = [{"rfilename": file} for file in files]
            return self.reply({"id": repo, "sha": revision, "private": hub.private[repo], "siblings": siblings})
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.fails():
            return None
        if "/commit/" in self.path:
            return self.commit("/".join(self.path.split("/")[3:5]), map(json.loads, body.splitlines()))
        request = json.loads(body)
        if self.path == "/api/repos/create":
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            hub.repos.setdefault(repo, {})
            hub.commits.setdefault(repo, 0)
            hub.private.setdefault(repo, bool(request.get("private")) or request.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            modes = {f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in request["files"]}
            return self.reply(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            objects = [o | {"actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in request["objects"]]
            return self.reply({"transfer": "basic", "objects": objects})
        return self.reply({})

    def commit(self, repo, lines):
        hub = self.server
        if hub.refuses_commits:
            return self.reply({"error": "Storage quota reached"}, 403, Content_Type="application/json")
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                hub.repos[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                hub.repos[repo][value["path"]] = hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del hub.repos[repo][value["path"]]
        hub.commits[repo] += 1
        return self.reply(
            {"commitUrl": f"{hub.url}/{repo}/commit/{hub.revision(repo)}", "commitOid": hub.revision(repo)}
        )
