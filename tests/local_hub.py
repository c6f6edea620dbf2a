"""A stand-in for the Hub on loopback, which the real client downloads from and pushes to."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.created = []
        self.seconds_for_weights = 0
        # The status to answer with, by a file's path under `folder`.
        self.faults = {}
        # The headers and the body of each POST.
        self.posted = []
        # While this is a list, weights go to large-file storage, which notes their address and then never answers.
        self.stalled_uploads = None
        self.closing = threading.Event()

    def start(self, *arguments):
        """The client reads its address as it is imported, so this starts a new interpreter."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": str(self.folder.with_name("cache")), "HF_TOKEN": "hf_x"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        words = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def python(self, *arguments, status=0):
        process = self.start(*arguments)
        stdout, stderr = process.communicate()
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def command(self, *arguments, status=0):
        return self.python("-m", "maskwright", *arguments, status=status)

    def server_close(self):
        self.closing.set()
        super().server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=(), seconds=0):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.server.requests.append((self.command, self.path))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            time.sleep(seconds)
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        root = self.server.folder
        if match := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path):
            file = root / match[1] / match[3]
            if match[2] not in ("main", "v1", COMMIT):
                return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
            if status := self.server.faults.get(f"{match[1]}/{match[3]}"):
                return self.reply({}, status)
            if file.is_file():
                content = file.read_bytes()
                seconds = self.server.seconds_for_weights if file.suffix in (".bin", ".safetensors") else 0
                return self.reply(content, headers={"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, seconds=seconds)
        elif match := re.fullmatch(r"/api/(datasets/[^/]+/[^/]+)/revision/.+", path):
            return self.reply({"id": match[1], "sha": COMMIT})
        elif match := re.fullmatch(r"/api/(datasets/[^/]+/[^/]+)/tree/[^/]+", path):
            files = [file for file in (root / match[1]).rglob("*") if file.is_file()]
            entries = [{"path": str(file.relative_to(root / match[1])), "size": file.stat().st_size} for file in files]
            return self.reply([entry | {"type": "file", "oid": COMMIT} for entry in entries])
        return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.stalled_uploads.append(self.path)
        self.server.closing.wait()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posted.append((str(self.headers), body))
        if self.path == "/api/repos/create":
            self.server.created.append(request := json.loads(body))
            return self.reply({"url": f"{self.server.url}/{request['organization']}/{request['name']}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            for file in files:
                is_large = self.server.stalled_uploads is not None and file["path"].endswith((".safetensors", ".onnx"))
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return self.reply({"files": files})
        if self.path.endswith("/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{self.server.url}/storage/{each['oid']}"}}
            return self.reply({"objects": objects})
        if match := re.match(r"/api/models/(.+)/commit/", self.path):
            (folder := self.server.folder / match[1]).mkdir(parents=True, exist_ok=True)
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    (path := folder / entry["value"]["path"]).parent.mkdir(exist_ok=True)
                    path.write_bytes(base64.b64decode(entry["value"]["content"]))
            return self.reply({"commitUrl": f"{self.server.url}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.reply({})
