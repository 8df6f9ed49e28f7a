"""The fake server as `vllm serve`, steered by files in $FAKE_FOLDER.

Each start is appended to `starts`. While `hold` exists, the config with two seats stops at its fifth request
and creates `holding`. While `die` exists it exits there instead. `step_s` holds the time of a token.
"""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from fake_server import FakeServer


def main():
    folder, words = Path(os.environ["FAKE_FOLDER"]), sys.argv[1:]
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    with (folder / "starts").open("a") as file:
        print(json.dumps({"words": words, "env": dict(os.environ)}), file=file)
    print("Logged in with", os.environ.get("HF_TOKEN"), flush=True)
    server, seats = FakeServer(int(flags["--port"])), int(flags.get("--max-num-seqs", 256))
    server.model, server.settings = words[0], {"max_num_seqs": seats}
    server.api_key = os.environ.get("VLLM_API_KEY")
    if (folder / "step_s").exists():
        server.step_s = float((folder / "step_s").read_text())

    def fault(_):
        while seats == 2 and len(server.bodies) >= 5:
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
