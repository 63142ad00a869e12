"""The key-value store through which ranks talk without a process group: before they have one, or between two."""

import itertools
import logging
import os
import pickle
import resource
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from unimass.data_tools.common import hub
from unimass.data_tools.common.errors import TrainingError, UserError, arg
from unimass.pretrain.cluster.launchers import JOINS_STORE, Placement

log = logging.getLogger(__name__)

Value = TypeVar("Value")

MEETING_VARIABLE = "UNIMASS_MEETING"  # a launcher's store outlives a set of ranks, so each set has keys of its own
TIME_TO_MEET = timedelta(minutes=10)
TIME_TO_ANSWER = timedelta(days=20)  # the first rank may prepare data or wait for a pipe. Its death is noticed at once
FILES_PER_RANK = 4  # a socket in each of the two gloo groups, and two to the first rank's store
OTHER_FILES = 512  # for shards of data, loader workers and NCCL

_stores: dict[tuple[int, str], Any] = {}  # kept alive, since on the first rank a store is also the server
_meetings, _gatherings = itertools.count(), itertools.count()


def next_meeting() -> dict[str, str]:
    """The variable that gives new ranks their own keys. All of a launcher's processes must ask for it in step."""
    return {MEETING_VARIABLE: f"{os.environ.get(MEETING_VARIABLE, '')}/{next(_meetings)}"}


def meeting_store(timeout: timedelta = TIME_TO_MEET) -> Any:
    """A collective that returns the store at MASTER_ADDR. Ranks that this process forks later will join it."""
    import torch.distributed as dist

    if (key := (os.getpid(), os.environ["MASTER_PORT"])) not in _stores:
        _allow_open_files(FILES_PER_RANK * int(os.environ["WORLD_SIZE"]) + OTHER_FILES)
        _stores[key], _, _ = next(dist.rendezvous("env://", timeout=timeout))
        os.environ[JOINS_STORE] = "True"
    _stores[key].set_timeout(timeout)
    restart, meeting = (os.environ.get(name, 0) for name in ("TORCHELASTIC_RESTART_COUNT", MEETING_VARIABLE))
    return dist.PrefixStore(f"unimass/{restart}/{meeting}", _stores[key])


def gather(placement: Placement | None, value: Value, timeout: timedelta = TIME_TO_MEET) -> list[Value]:
    """A collective that returns every rank's value. Without a placement, this process is alone."""
    if placement is None or placement.size == 1:
        return [value]
    placement.export()
    number = next(_gatherings)
    keys = [f"gathered/{number}/{rank}" for rank in range(placement.size)]
    try:
        store = meeting_store()
        store.set(keys[placement.rank], pickle.dumps(value))
        try:
            store.wait(keys, timeout)
            values = list(map(pickle.loads, store.multi_get(keys)))
        finally:  # a stop signal is raised as the wait ends, and the first rank must not be left waiting below
            store.set(f"{keys[placement.rank]}/read", "")
        if placement.rank == 0:  # it serves the store, so it leaves last
            store.wait([f"{key}/read" for key in keys])
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if number:  # they have met before
            raise TrainingError(f"another rank has ended, and its own output says why ({reason})") from None
        remedy = f"run the command on all of them, or start it without a launcher and give {arg.nproc}"
        raise TrainingError(f"the launcher's {placement.size} ranks did not meet ({reason}); {remedy}") from None
    return values


def on_first_rank(placement: Placement | None, work: Callable[[], Value]) -> Value:
    """A collective that calls `work` on the first rank, and returns its result or raises its error on every rank."""
    if placement is None:
        return work()
    gather(placement, None)  # a rank that never comes is missed now, and not after the work
    outcome: Any = None
    try:
        outcome = None if placement.rank else work()
    except (UserError, TrainingError, OSError, KeyboardInterrupt) as error:
        outcome = error
    outcome = gather(placement, outcome, TIME_TO_ANSWER)[0]
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@contextmanager
def first_rank_downloads(placement: Placement | None, names: Iterable[str | None]) -> Iterator[None]:
    """A context whose block runs on the first rank first, so that the others need not meet the hub's rate limit.

    `names` are the models that the block may open. If all are local paths, no rank waits for another.
    """
    if placement is None or all(not name or Path(name).exists() for name in names):
        yield
        return
    gather(placement, None)
    if placement.rank > 0:
        hub.downloads.update(gather(placement, hub.downloads, TIME_TO_ANSWER)[0])
    try:
        yield
    finally:
        if placement.rank == 0:  # even after an error, which the others will then meet for themselves
            gather(placement, hub.downloads)


def _allow_open_files(needed: int) -> None:
    """Raises this process's limit on open files as far as it may. The usual 1,024 is too few for 512 ranks."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if hard < needed:
        log.warning("this job may need %d open files, but `ulimit -Hn` is %d; ask for a higher limit", needed, hard)
