"""Real ranks on loopback, started as torchrun starts them, and kept for one call after another."""

import contextlib
import os
import pickle
import socket
import sys
import traceback

import torch.distributed as dist

PATIENCE_SECONDS = 180


def loopback_store():
    """By itself a store listens on every address. torchrun shares one that its process has."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"multi_tenant": True, "wait_for_workers": False}
    return dist.TCPStore(
        "127.0.0.1", port, None, True, master_listen_fd=listener.detach(), **options
    )


class Ranks:
    def __init__(self, size):
        from tests.forking import CONTEXT  # Run as a script, this file cannot import `tests`.

        self._store, self._pipes, self.processes = loopback_store(), [], []
        self.usable = True
        for rank in range(size):
            variables = {
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self._store.port),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
            }
            ours, theirs = CONTEXT.Pipe()
            self.processes.append(CONTEXT.Process(target=_serve, args=(theirs, variables)))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def start(self, function, *args, **kwargs):
        self.usable = False
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))

    def outcome(self, rank):
        """What the call returned or raised there."""
        assert self._pipes[rank].poll(PATIENCE_SECONDS), f"rank {rank} hangs"
        return pickle.loads(self._pipes[rank].recv_bytes())

    def outcomes(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        found = [self.outcome(rank) for rank in range(len(self._pipes))]
        self.usable = True
        return found

    def run(self, function, *args, **kwargs):
        """Each rank's result."""
        self.start(function, *args, **kwargs)
        results = []
        for rank in range(len(self._pipes)):
            results.append(result := self.outcome(rank))
            assert not isinstance(result, Exception), f"rank {rank}: {result.trace}"
        self.usable = True
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def rank():
    return int(os.environ.get("RANK", 0))


def _serve(pipe, variables):
    os.environ.update(variables)
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                error.trace, result = traceback.format_exc(), error
            pipe.send_bytes(pickle.dumps(result))  # which `send` would put in shared memory


if __name__ == "__main__":  # torchrun itself, with its store on loopback
    from torch.distributed.run import main

    store = loopback_store()
    main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
