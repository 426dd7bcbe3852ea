"""A single worker in a child process. Unlike `multiprocessing`, this doesn't run the user's script again."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from embedforest.errors import RunError
from embedforest.runtime.worker_group import WorkerGroup


def in_own_process(function: Callable[[WorkerGroup], Any], worker_group: WorkerGroup) -> Any:
    with subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump((function, worker_group.threads), child.stdin)
            child.stdin.close()
            while (message := pickle.load(child.stdout))[0] != "result":
                if message[0] == "error":
                    raise message[1]
                getattr(worker_group, message[0])(*message[1:])
            return message[1]
        except EOFError:
            raise RunError(f"The worker process ended with status {child.wait()}") from None
        finally:
            child.kill()


def _serve() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries' prints must not mix with the messages

    def send(*message: Any) -> None:
        pickle.dump(message, channel)
        channel.flush()

    function, threads = pickle.load(sys.stdin.buffer)
    try:
        send(
            "result",
            function(WorkerGroup(threads=threads, progress=partial(send, "progress"), point=partial(send, "point"))),
        )
    except Exception as error:
        send("error", error)


if __name__ == "__main__":
    _serve()
