"""Keep a file of each live Ray actor's name and pid. Usage: actor_pids.py ADDRESS FILE

Only Ray knows which process is which actor. A client may die with Ray's head, so this one is not
in the harness.
"""

import json
import sys
import time
from pathlib import Path

from ray._private.state import GlobalState
from ray._raylet import GcsClientOptions

from queue_service.tools.local.folder import write_private


def main(address: str, file: Path) -> None:
    state = GlobalState()
    state._initialize_global_state(
        GcsClientOptions.create(
            address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
        )
    )
    while True:
        actors = state.actor_table(None, actor_state_name="ALIVE").values()
        write_private(file, json.dumps({actor["Name"]: actor["Pid"] for actor in actors}))
        time.sleep(0.25)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
