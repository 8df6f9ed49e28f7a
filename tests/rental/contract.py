"""Checks calls, and the stand-in's answers, against RunPod's OpenAPI file."""

import re
from functools import cache

import jsonschema
import yaml

# The saved file is older than these. They follow the spec in runpod/runpod-mcp at commit 28148057.
_NEWER_FIELDS = ("entrypoint", "cmd", "ssh", "minCudaVersion")
_NEWER_PARAMETERS = ("cursor",)


@cache
def _read(path):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def assert_follows_the_spec(calls, shared):
    spec = _read(shared / "runpod" / "openapi.yaml")

    def resolved(node):
        return (
            spec["components"][node["$ref"].split("/")[2]][node["$ref"].split("/")[3]]
            if "$ref" in node
            else node
        )

    def validate(value, schema):
        jsonschema.Draft202012Validator(schema | {"components": spec["components"]}).validate(value)

    for call in (call for call in calls if call.path != "/graphql"):
        operation = spec["paths"][re.sub(r"(?<=/pods/)[^/]*", "{id}", call.path)][call.method.lower()]
        parameters = {p["name"]: p["schema"] for p in map(resolved, operation.get("parameters", ()))}
        for name in call.query.keys() - _NEWER_PARAMETERS:
            parse = {"array": lambda text: text.split(","), "integer": int}.get(
                parameters[name].get("type"), str
            )
            validate(parse(call.query[name]), parameters[name])
        if call.body:
            older = {name: value for name, value in call.body.items() if name not in _NEWER_FIELDS}
            if "gpu" in older:
                older["gpu"] = {
                    name: value for name, value in older["gpu"].items() if name not in _NEWER_FIELDS
                }
            validate(older, operation["requestBody"]["content"]["application/json"]["schema"])
        if call.status < 300 and isinstance(call.answer, dict):
            validate(
                call.answer, operation["responses"][str(call.status)]["content"]["application/json"]["schema"]
            )
