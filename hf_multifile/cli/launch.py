"""Starts the ranks of `hf-multifile train` through torchrun, and ends them with the command."""

import logging
import os
import socket
import threading
import time

import psutil

_COMMAND = "HF_MULTIFILE_COMMAND"  # in a rank, the id of the process that has started it


def is_under_launcher() -> bool:
    return any(name in os.environ for name in ("LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))


def run_ranks(count: int, argv: list[str]) -> None:
    """Run `train` on so many processes of this machine, and wait for them."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        address = ["--master_addr=127.0.0.1", f"--master_port={server.getsockname()[1]}"]
    for name in ("torch.distributed.run", "torch.distributed.elastic.multiprocessing.api"):
        logging.getLogger(name).disabled = True  # a rank says itself what went wrong
    os.environ[_COMMAND] = str(os.getpid())
    try:
        run.main([f"--nproc_per_node={count}", *address, "--module", "hf_multifile", "train", *argv])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise ChildProcessError(f"Rank {rank} has ended with status {failure.exitcode}, and so has the run.") from None
    except SignalException:
        raise KeyboardInterrupt from None
    finally:
        del os.environ[_COMMAND]


def end_with_the_command() -> None:
    """In a rank, watch the command. torchrun gives each rank a session of its own, which a SIGKILL would not reach."""

    def watch(command: int) -> None:
        while psutil.Process().ppid() == command:
            time.sleep(0.1)
        os._exit(1)

    if command := os.environ.pop(_COMMAND, None):
        threading.Thread(target=watch, args=(int(command),), daemon=True).start()
