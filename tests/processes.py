"""Runs `unimass` in real processes, each with a time limit.

They are forked from a server that has done the imports, which would otherwise take most of a test's time.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.flags import last_wins
from unimass.pretrain import cli
from unimass.pretrain.cluster.launchers import LOOPBACK, free_port

TIMEOUT = 200
ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ORIGINAL_ENVIRONMENT = dict(os.environ)
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}")
# Vector instructions are no part of a GPU's path, and inductor's probes for them take longer than our kernels.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="0", TORCHINDUCTOR_COMPILE_THREADS="1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it, and children would inherit that

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["benchmarks.preloaded"])


@functools.cache
def _start_fork_server():
    with contextlib.chdir(ROOT):  # it looks for its preload in the working folder, which a test may have changed
        multiprocessing.forkserver.ensure_running()


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self

    def refused(self, *phrases):
        """A user's mistake: one line with the cause, and no traceback."""
        assert self.code == 2, self.out + self.err
        assert len(self.err.splitlines()) == 1, self.err
        for phrase in phrases:
            assert phrase in self.err
        return self


def _child(arguments, folder, before):
    assert "benchmarks.preloaded" in sys.modules, "the fork server's preload failed, which it does in silence"
    os.setsid()
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    if before:
        before()
    sys.argv[1:] = arguments  # as the command is started, so that this process is the rank that `before` prepared
    sys.exit(cli.main())


class Running:
    """`before`, a picklable function, runs in the new process first."""

    def __init__(self, *arguments, before=None):
        self._logs = tempfile.TemporaryDirectory()
        self._folder = Path(self._logs.name)
        for name in ("out", "err"):
            (self._folder / name).touch()
        _start_fork_server()
        self.process = _forks.Process(target=_child, args=(last_wins(arguments), self._folder, before))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self._logs.cleanup()

    def ranks(self):
        """Of a run with --nproc, in order."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda rank: rank.pid)

    def result(self):
        return Result(self.process.exitcode, *((self._folder / name).read_text() for name in ("out", "err")))

    def until(self, condition, poll=0.02):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.result()
            time.sleep(poll)

    def wait(self):
        self.process.join(TIMEOUT)
        assert not self.process.is_alive(), self.result()
        return self.result()


def unimass(*arguments, before=None):
    with Running(*arguments, before=before) as running:
        return running.wait()


def _as_rank(rank, size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))


def launched(*commands):
    """Runs one rank for each command, with the variables that `torchrun` sets."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Running(*command, before=functools.partial(_as_rank, rank, len(commands), port)))
            for rank, command in enumerate(commands)
        ]
        return [rank.wait() for rank in ranks]


def run(*command, timeout=TIMEOUT, **options):
    """Any program, from scratch. Whatever it started ends with it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **pipes, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return Result(process.returncode, out, err)


def python_without_torch(program, *arguments, **options):
    """Runs one line of Python from scratch, and fails it if torch has been loaded by its end."""
    guarded = f"import sys\ntry: {program}\nfinally: assert 'torch' not in sys.modules, 'torch was loaded'"
    return run(sys.executable, "-c", guarded, *arguments, **options)


def unimass_without_torch(*arguments, **options):
    return python_without_torch("from unimass.pretrain.cli import main; sys.exit(main())", *arguments, **options)


@functools.cache
def gpu_gib():
    """The memory of the first GPU, which the other helpers here hide, or 0 without one."""
    if not shutil.which("nvidia-smi"):
        return 0
    program = "import torch; print(torch.cuda.mem_get_info()[1] >> 30 if torch.cuda.is_available() else 0)"
    return int(run(sys.executable, "-c", program, env=ORIGINAL_ENVIRONMENT).ok().out)
