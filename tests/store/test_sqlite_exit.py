"""After a clean exit, a SQLite file is whole by itself."""

import shutil

import pytest

SEND = "def send():\n    [jobs.send_sync(n) for n in range(20)]\n"
ENDINGS = {
    "returns": "send()",
    "exits": "send(); sys.exit(0)",
    "is async": "async def main():\n    [await jobs.send(n) for n in range(20)]\n"
    "asyncio.run(main())",
    "sends at exit": "import atexit; atexit.register(send)",
    "leaves a connection of its own open": "import ctypes, sqlite3; send()\n"
    "own = sqlite3.connect('store.db'); own.execute('SELECT * FROM sqlite_master').fetchall()\n"
    "ctypes.pythonapi.Py_IncRef(ctypes.py_object(own))",
    "sends from a forked child": "import multiprocessing\n"
    "child = multiprocessing.get_context('fork').Process(target=send); child.start(); child.join()",
}


@pytest.mark.new_interpreters
@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_copy_of_the_file_has_every_send_of_a_program_that(app, make_mq, tmp_path, ending):
    app.write(f"jobs = mq.channel('jobs')\n{SEND}{ENDINGS[ending]}")
    program = app.python("app.py")
    assert (await app.exit_code(program), app.output(program)) == (0, "")
    shutil.copy(tmp_path / "store.db", tmp_path / "copy.db")
    assert len(await make_mq(store=f"sqlite:///{tmp_path}/copy.db").admin.handoffs()) == 20
