"""Run in vLLM's venv: the matrix parameters of each config's text model, as `transformers` builds it."""

import json
import sys
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoModel

counts = {}
for file in map(Path, sys.argv[2:]):
    raw = json.loads(file.read_text())
    raw.pop("quantization_config", None)
    if raw.get("model_type") == "kimi_k2":  # its own code is DeepSeek V3's
        raw["model_type"] = "deepseek_v3"
    if raw.get("model_type") not in CONFIG_MAPPING:
        continue
    config = CONFIG_MAPPING[raw["model_type"]].from_dict(raw).get_text_config()
    if type(config) not in MODEL_MAPPING:
        continue
    with torch.device("meta"):
        body = AutoModel.from_config(config)
    tied = raw.get("tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    counts[file.name] = body.num_parameters() + (0 if tied else config.vocab_size * config.hidden_size)
Path(sys.argv[1]).write_text(json.dumps(counts))
