"""What the demo's own processes run: `mq` for its worker, and the sender as a script."""

import os
import sys
import time
from pathlib import Path

from handoff_mq.demo.agents import Agents
from handoff_mq.mq import HandoffMQ

mq = HandoffMQ()
agents = Agents(mq, Path(os.environ["HANDOFF_DEMO_FOLDER"]))

if __name__ == "__main__":
    agents.note("sender_got", agents.write_report("tides"))
    if "--linger" in sys.argv:
        time.sleep(60)  # until it is killed
