"""The build step that puts Vega's script into the package, for pages that draw their charts offline.

vl-convert bundles the script and takes 84 MB, so only the build needs it. pyproject.toml names this class.
"""

from pathlib import Path

import vl_convert
from setuptools.command.build_py import build_py

_NOTICE = (
    "/*! Vega, Vega-Lite and Vega-Embed: copyright University of Washington Interactive Data Lab, "
    "BSD-3-Clause, https://github.com/vega/vega/blob/main/LICENSE. Bundled by vl-convert. */\n"
)


class BuildWithVega(build_py):  # type: ignore[misc]
    """Adds `vega.js` beside `html.py`, in a wheel and in a strict editable install."""

    @property
    def script(self) -> Path:
        return Path(self.build_lib, "tracefit", "analysis", "document", "vega.js")

    def run(self) -> None:
        super().run()
        self.script.parent.mkdir(parents=True, exist_ok=True)
        bundle = vl_convert.javascript_bundle().replace("</script", "<\\/script")
        self.script.write_text(_NOTICE + bundle, encoding="utf-8")

    def get_outputs(self, include_bytecode: bool = True) -> list[str]:
        return [*super().get_outputs(include_bytecode), str(self.script)]
