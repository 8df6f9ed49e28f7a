"""Usage, in vLLM's venv: engine_config.py LINES.json OUT.json

Writes, for each list of words, why vLLM refuses to make an engine's config of it, or null.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR", HF_HUB_OFFLINE="1")

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, refusals = EngineArgs.add_cli_args(FlexibleArgumentParser()), []
for words in json.loads(Path(sys.argv[1]).read_text()):
    try:
        EngineArgs.from_cli_args(parser.parse_args([*words, "--skip-tokenizer-init"])).create_engine_config()
        refusals.append(None)
    except (ValueError, SystemExit) as error:
        refusals.append(repr(error))
Path(sys.argv[2]).write_text(json.dumps(refusals))
