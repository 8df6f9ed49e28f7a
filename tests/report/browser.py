"""A page as Chromium shows it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync "
    "--disable-component-update --enable-logging=stderr --virtual-time-budget=30000 --dump-dom"
)


class Dom(HTMLParser):
    """The visible text, the names of all elements, and the number of data marks in each chart."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.marks, self.drawn = "", set(), [], None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        if tag == "body":
            self.drawn = attrs.get("data-drawn")
        if attrs.get("id", "").startswith("chart-"):
            self.marks.append(0)
        if tag in ("path", "line") and attrs.get("role") == "graphics-symbol":
            self.marks[-1] += 1

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data


@dataclass
class Visit:
    dom: Dom
    console: list
    requests: list


def visit(page):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium to run this test"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "net.json")
        words = [chromium, *FLAGS.split(), f"--user-data-dir={folder}", f"--log-net-log={log}"]
        words += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
        done = subprocess.run(
            [*words, Path(page).as_uri()], capture_output=True, text=True, timeout=180, check=True
        )
        events = [event.get("params", {}) for event in json.loads(log.read_text())["events"]]
    # A file's origin is "null". The browser's own requests have none.
    requests = [event["url"] for event in events if event.get("initiator") == "null"]
    return Visit(Dom(done.stdout), re.findall(r":CONSOLE.*", done.stderr), requests)
