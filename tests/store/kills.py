"""What a kill leaves on disk, without the cost of a process for each: a copy, taken at that moment."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

STEPS = ("rename", "replace", "link", "fsync", "utime")


@contextmanager
def before_each_step(visit):
    """Call `visit()` whenever this thread is about to change the disk, or has just written to it."""
    thread, busy = threading.get_ident(), False

    def watched(function):
        def call(*args, **options):
            nonlocal busy
            if threading.get_ident() == thread and not busy:
                busy = True
                visit()
                busy = False
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def killed_at(step, folder, work):
    """Leave `folder` as a kill at that step of `work` would. Gives whether the work had so many steps."""
    left, seen = folder.with_name("as-killed"), []

    def visit():
        if len(seen) == step:
            shutil.copytree(folder, left)
        seen.append(step)

    try:
        with before_each_step(visit):
            work()
    finally:
        if left.exists():
            shutil.rmtree(folder)
            left.rename(folder)
    return len(seen) > step
