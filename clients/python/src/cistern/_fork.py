"""gRPC's threads do not survive a fork, and a child that used it would hang. So it is refused."""

import ctypes
import os

from ._errors import Error

_grpc_pid: int | None = None


def is_forked() -> bool:
    """Whether this process is a fork of one that had made a client."""
    return _grpc_pid not in (None, os.getpid())


def keep_for_ever(channel: object) -> None:
    """A fork that freed its last channel would wait for a thread that only its parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


def claim_grpc() -> None:
    """Call this before each use of gRPC. It raises in a fork of a process that has used it."""
    global _grpc_pid
    if is_forked():
        raise Error(
            "gRPC cannot be used in a fork of a process that has used it: use threads, or "
            "multiprocessing's 'spawn' start method and cistern.connect in each process"
        )
    if _grpc_pid is None:
        # Otherwise gRPC restarts its threads in every fork, where they run the parent's unfinished
        # calls. That can crash a child which never uses gRPC, such as a worker of a process pool.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        _grpc_pid = os.getpid()
