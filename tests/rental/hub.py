"""A stand-in for the Hugging Face hub on 127.0.0.1, with its statuses and its X-Error-Code headers."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_PLANTEDtoken"
# By model: whether it is gated, and its files in GB.
MODELS = {
    "meta-llama/Llama-3.3-70B-Instruct": (
        True,
        {"model-1.safetensors": 141.1, "original/x.safetensors": 141},
    ),
    "acme/new": (False, {"model.safetensors": 200, "consolidated.safetensors": 200}),
    "acme/small": (False, {"model.safetensors": 2}),
    "acme/out-of-scope": (False, {}),  # a fine-grained token lacks the permission
    "acme/cut": (False, {}),  # its downloads break off
}


class Hub(ThreadingHTTPServer):
    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{self.server_port}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        listing, model = re.match(r"(/api/models)?/([^/]+/[^/?]+)", self.path).groups()
        gated, files = MODELS.get(model, (False, None))
        status, headers, body = 200, {"X-Repo-Commit": "0" * 40, "ETag": '"1"'}, {"architectures": ["New"]}
        if files is None:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif listing:  # it is public, even for a gated model
            body = {
                "id": model,
                "siblings": [{"rfilename": n, "size": int(gb * 1e9)} for n, gb in files.items()],
            }
        elif gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif model == "acme/out-of-scope":
            status, headers = 403, {"X-Error-Message": "Please enable access to public gated repositories"}
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        data = data[:5] if model == "acme/cut" else data
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET
