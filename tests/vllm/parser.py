"""Usage, in vLLM's venv: parser.py LINES.json OUT.json

Writes what `vllm serve`'s own parser knows of each flag, and what it makes of each list of words.
"""

import argparse
import json
import sys
from pathlib import Path

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
flags = {}
for action in parser._actions:
    kind = action.type
    if getattr(kind, "__name__", "") == "_optional_type":
        kind = kind.__closure__[0].cell_contents
    flags[action.dest] = {
        "spellings": action.option_strings,
        "negative": list(getattr(action, "negative_option_strings", ())),
        "action": type(action).__name__,
        "nargs": action.nargs,
        "type": getattr(kind, "__name__", None),
        "default": action.default if type(action.default) in (bool, int, float, str) else None,
    }
    # What is tested is how words become values, and not which values each flag allows.
    action.choices, action.default = None, argparse.SUPPRESS
    if action.nargs == "+" or flags[action.dest]["type"] not in (
        "int",
        "float",
        "human_readable_int",
        "human_readable_int_or_auto",
    ):
        action.type = None
parsed = [vars(parser.parse_args(words)) for words in json.loads(Path(sys.argv[1]).read_text())]
Path(sys.argv[2]).write_text(json.dumps({"flags": flags, "parsed": parsed}, default=str))
