"""What a user gets: the README's example, and an installed package outside the checkout."""

import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support.docs import ROOT, blocks, python_blocks

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readmes_example(tmp_path):
    (tmp_path / "example.py").write_text(python_blocks("README.md")[0])
    lines = blocks("README.md", "sh")[1].splitlines()
    python = {"python": [sys.executable], "handoff-mq": [sys.executable, "-m", "handoff_mq"]}
    commands = [shlex.split(line, comments=True) for line in lines]
    first, _, last = (run(*python[program], *rest, cwd=tmp_path) for program, *rest in commands)
    assert sorted(first.splitlines()) == ["checking history", "checking policy", "suspended"]
    assert last == "paying order 7\ncompleted\n"


def test_the_program_with_a_publisher(tmp_path):
    (tmp_path / "example.py").write_text(python_blocks("docs/sending.md")[1])
    assert (
        run(sys.executable, "example.py", cwd=tmp_path) == "pricing\nreserving\norder-request-7\n"
    )
    assert run(sys.executable, "example.py", cwd=tmp_path) == "order-request-7\n"


@pytest.mark.timeout(400)
def test_a_wheel_and_a_git_url_each_run_the_demo(tmp_path):
    copy, home = tmp_path / "copy", tmp_path / "home"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", *author, *step, cwd=copy)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", copy, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"handoff_mq"}
    run(sys.executable, "-m", "venv", "--without-pip", home, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", home / "bin/python")
    for target in (wheel, f"git+{copy.as_uri()}"):
        run(*pip, "install", "--no-compile", "-c", ROOT / "requirements-dev.txt", target, cwd=home)
        assert "stories held" in run(home / "bin/handoff-mq", "demo", cwd=home)
        assert run(home / "bin/handoff-mq", "--version", cwd=home) == f"handoff-mq {VERSION}\n"
        run(*pip, "uninstall", "--yes", "handoff-mq", cwd=home)
