"""What a user gets: the README's example, and an installed package outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.docs import ROOT, python_blocks


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readmes_first_example(tmp_path):
    (tmp_path / "example.py").write_text(python_blocks("README.md")[0])
    assert (
        run(sys.executable, "example.py", cwd=tmp_path) == "pricing\nreserving\norder-request-7\n"
    )
    assert run(sys.executable, "example.py", cwd=tmp_path) == "order-request-7\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(tmp_path, source):
    copy, home = tmp_path / "copy", tmp_path / "home"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=copy)
        [target] = copy.glob("dist/*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(target).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"handoff_mq"}
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run("git", *author, *step, cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", home, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", home / "bin/python")
    run(*pip, "install", "--no-compile", "-c", ROOT / "requirements-dev.txt", target, cwd=home)
    shutil.rmtree(copy)
    assert "stories held" in run(home / "bin/handoff-mq", "demo", cwd=home)
