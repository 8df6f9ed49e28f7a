"""The fake server as `vllm serve`, steered by files in $FAKE_FOLDER.

Each start is appended to `starts`. While `hold` exists, the config with max_num_seqs 2 stops at its fifth
request and creates `holding`. While `die` exists it exits there instead. `step_s` holds the time of a token.
A start on a pod that `log-POD` names prints that file and exits, and so does any start while `log` exists.
While `download` exists a start first downloads a model, for as many seconds as that says.
"""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from fake_server import FakeServer


def download(model, seconds):
    """As huggingface_hub does. After a negative time it stalls."""
    blobs = Path(os.environ["HOME"], ".cache/huggingface/hub", f"models--{model.replace('/', '--')}", "blobs")
    blobs.mkdir(parents=True, exist_ok=True)
    for _ in range(int(abs(seconds) * 10)):
        with (blobs / "0123.incomplete").open("ab") as file:
            file.write(b"x" * 8192)
        time.sleep(0.1)
    time.sleep(600 * (seconds < 0))
    (blobs / "0123.incomplete").rename(blobs / "0123")


def main():
    folder, words = Path(os.environ["FAKE_FOLDER"]), sys.argv[1:]
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    with (folder / "starts").open("a") as file:
        print(json.dumps({"words": words, "env": dict(os.environ)}), file=file)
    print("Logged in with", os.environ.get("HF_TOKEN"), flush=True)
    for log in filter(Path.exists, (folder / "log", folder / f"log-{os.environ.get('RUNPOD_POD_ID')}")):
        sys.exit(log.read_text())
    if (folder / "download").exists():
        download(words[0], float((folder / "download").read_text()))
    server, seqs = FakeServer(int(flags["--port"])), int(flags.get("--max-num-seqs", 256))
    server.model, server.settings = words[0], {"max_num_seqs": seqs}
    server.api_key = os.environ.get("VLLM_API_KEY")
    if (folder / "step_s").exists():
        server.step_s = float((folder / "step_s").read_text())

    def fault(_):
        while seqs == 2 and len(server.bodies) >= 5:
            if (folder / "die").exists():
                print("RuntimeError: CUDA error: an illegal memory access", flush=True)
                os._exit(3)
            if not (folder / "hold").exists():
                return
            (folder / "holding").touch()
            time.sleep(0.05)

    server.fault = fault
    server.serve_forever()


if __name__ == "__main__":
    main()
