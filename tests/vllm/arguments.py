"""Usage, in vLLM's venv: arguments.py LINES.json OUT.json

Puts each list of words through the checks that `vllm serve` makes before it loads a model, and writes what it
says against each, or null.
"""

import json
import os
import sys
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser


def objection(words):
    assignments = [*takewhile(lambda word: "=" in word, words)]
    try:
        with patch.dict(os.environ, (word.split("=", 1) for word in assignments)):
            arguments = parser.parse_args(words[len(assignments) :])
            arguments.model = arguments.model_tag
            validate_parsed_serve_args(arguments)
            AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


if __name__ == "__main__":
    parser = make_arg_parser(FlexibleArgumentParser())
    Path(sys.argv[2]).write_text(json.dumps([*map(objection, json.loads(Path(sys.argv[1]).read_text()))]))
