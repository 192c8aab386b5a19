"""The examples of docs/waiting.md do what the page says, in a sandbox."""

from tests.support.docs import python_blocks


def test_the_examples(mq):
    paid = []
    names = {
        "mq": mq,
        "__name__": __name__,
        "pay": lambda case, cents: paid.append(cents) or "paid",
    }
    for block in python_blocks("docs/waiting.md"):
        exec(block, names)
    names["test_an_approval"]()
    names["test_nobody_answers"]()
    assert paid == [4000]
