import json
import sys
from pathlib import Path

import pytest

from tests import fake_server

FAKE_VLLM = json.dumps([sys.executable, str(Path(fake_server.__file__))])


@pytest.fixture
def experiment(tmp_path, trace_file):
    """Write an experiment file beside `trace.jsonl`: by default 8 requests of 25 tokens, all at once."""

    def write(text, rows=((0, 20, 25),) * 8):
        trace_file(rows)
        path = tmp_path / "trial.toml"
        path.write_text(text.replace("FAKE_VLLM", FAKE_VLLM))
        return path

    return write
