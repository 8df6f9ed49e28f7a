"""Usage, in vLLM's venv: arguments.py LINES.json OUT.json

Puts each list of words through the checks that `vllm serve` makes before it loads a model, and writes what it
says against each, or null.
"""

import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser


def objection(words):
    try:
        arguments = parser.parse_args(words)
        arguments.model = arguments.model_tag
        validate_parsed_serve_args(arguments)
        AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


if __name__ == "__main__":
    parser = make_arg_parser(FlexibleArgumentParser())
    Path(sys.argv[2]).write_text(json.dumps([*map(objection, json.loads(Path(sys.argv[1]).read_text()))]))
