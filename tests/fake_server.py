"""A small stand-in for vLLM, for faults that the real one cannot be made to have on demand.

Run as a script it takes `vllm serve`'s words, so that an experiment can start it.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, port=0, tls=None):
        super().__init__(("127.0.0.1", port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.model, self.max_model_len, self.version, self.api_key = "fake", 4096, "0.35.0", None
        self.step_s, self.idle_s = 0.002, None
        self.settings = {"max_num_seqs": 256}  # None: no /server_info
        self.slots = threading.Semaphore(10_000)
        self.metrics = lambda: "vllm:num_requests_running 0\nvllm:num_preemptions_total 0\n"  # or None
        self.fault = lambda body: None  # the name of a way to fail this request
        self.refusal = lambda path, body: None  # a status and a message, for the trial request too
        self.card, self.pages = {}, {}  # more of its entry in /v1/models, and more routes
        self.count = len  # the tokens of a prompt
        self.events = None  # a function from a body to the pauses and events of its reply
        self.bodies, self.arrivals, self.trials, self.asked = [], [], [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose here."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def setup(self):
        self.timeout = self.server.idle_s
        super().setup()

    def reply(self, status, value):
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def refused(self):
        key = self.server.api_key
        if wrong := key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
        return wrong

    def do_GET(self):
        server = self.server
        pages = {
            "/health": "",
            "/version": {"version": server.version},
            "/v1/models": {
                "data": [{"id": server.model, "max_model_len": server.max_model_len} | server.card]
            },
            "/server_info": server.settings and {"vllm_config": {"scheduler_config": server.settings}},
            "/metrics": server.metrics() if self.path == "/metrics" else None,
        }
        server.asked.append((self.path, self.headers))
        page = (pages | server.pages).get(self.path.partition("?")[0])
        if not self.refused():
            self.reply(*((404, {"detail": "Not Found"}) if page is None else (200, page)))

    def event(self, value):
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))  # as vLLM does
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.refused():
            return
        self.server.asked.append((self.path, self.headers))
        fault = None
        if self.headers["User-Agent"] == "tracefit-trial":
            self.server.trials.append(body)
        else:
            self.server.arrivals.append(time.monotonic())
            self.server.bodies.append(body)
            fault = self.server.fault(body)
        if refusal := self.server.refusal(self.path, body):
            self.reply(refusal[0], {"error": {"message": refusal[1]}})
        elif fault == "500":
            self.reply(500, {"error": {"message": f"broke for {self.headers['Authorization']}"}})
        elif fault == "error_body":
            self.reply(200, {"error": {"message": "not really fine"}})
        else:
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            with self.server.slots, suppress(OSError):
                self.stream(body, fault)

    def stream(self, body, fault):
        if self.server.events:
            for each in (*self.server.events(body), "[DONE]"):
                time.sleep(each) if isinstance(each, float) else self.event(each)
            self.wfile.write(b"0\r\n\r\n")
            return
        prompt = self.server.count(body.get("prompt") or body["messages"][0]["content"]) - (fault == "prompt")
        total = body["max_tokens"] - (fault == "short")
        started = time.monotonic()
        for count in range(1, total + 1):
            time.sleep(max(started + count * self.server.step_s - time.monotonic(), 0))
            choice = {"text": " x", "finish_reason": "length" if count == total else None}
            self.event({"choices": [choice], "usage": {"prompt_tokens": prompt, "completion_tokens": count}})
            if fault == "stall":
                self.rfile.read(1)  # until the client hangs up
            if fault in ("stall", "hang_up"):
                return
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--ignore-max-num-seqs", action="store_true")
    args = parser.parse_args()
    if pids := os.environ.get("FAKE_PIDS"):  # like vLLM, it has a child that a signal to the parent misses
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        with open(pids, "a") as file:
            print(os.getpid(), child.pid, file=file)
    server = FakeServer(args.port)
    server.model = args.model
    server.settings = {"max_num_seqs": 256 if args.ignore_max_num_seqs else args.max_num_seqs}
    server.slots = threading.Semaphore(args.max_num_seqs)

    def die(_):
        if len(server.bodies) >= int(os.environ.get("FAKE_DIES_AT", 10**9)):
            print("RuntimeError: CUDA error: an illegal memory access", flush=True)
            os._exit(3)

    server.fault = die
    server.serve_forever()


if __name__ == "__main__":
    main()
