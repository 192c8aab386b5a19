"""Keeps the name and the folders of the recording machine out of the samples."""

import os
import socket
import sys
import tempfile
from traceback import StackSummary

from tests.released.releases import ROOT

_PRIVATE = [str(ROOT), sys.prefix, sys.base_prefix, tempfile.gettempdir() + os.sep]


def hide():
    """Workers store their host's name, and dead letters their tracebacks."""
    whole = StackSummary.format_frame_summary

    def without_folder(stack, frame, **options):
        return whole(stack, frame, **options).replace(os.path.dirname(frame.filename) + os.sep, "")

    StackSummary.format_frame_summary = without_folder
    socket.gethostname = lambda: "sample"


def check(dumped):
    for text in _PRIVATE:
        if text in dumped or text.encode().hex() in dumped.lower():
            raise ValueError(f"a sample gives away {text!r}")
