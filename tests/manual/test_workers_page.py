from handoff_mq.testing import Sandbox
from tests.support.docs import python_blocks


def test_the_example_of_lending_runs_in_a_sandbox():
    example = {}
    exec(python_blocks("docs/workers.md")[0], example)
    with Sandbox(example["mq"]) as sandbox:
        handoff = example["fibonacci"].send_sync(8)
        sandbox.drain_sync()
        assert handoff.result_sync(timeout=0) == 21
