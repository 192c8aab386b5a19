"""The releases that today's code must stay compatible with. Each has a folder here."""

import json
import lzma
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Release:
    """The folder of one released commit, which `record.py` writes."""

    name: str

    @property
    def package(self):
        """The released code. It is committed because a checkout may have no history."""
        return HERE / self.name / "package.tar.xz"

    @property
    def surface(self):
        return HERE / self.name / "surface.json"

    def samples(self, store_kind):
        return HERE / self.name / f"{store_kind}.json.xz"

    def scenes(self, store_kind):
        return json.loads(lzma.decompress(self.samples(store_kind).read_bytes()))

    def unpack(self, folder):
        """Returns the PYTHONPATH under which `handoff_mq` is the released code."""
        with tarfile.open(self.package) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in 3.11.4
            archive.extractall(folder / self.name)
        return os.pathsep.join([str(folder / self.name), str(ROOT)])


RELEASES = [Release(package.parent.name) for package in sorted(HERE.glob("*/package.tar.xz"))]
