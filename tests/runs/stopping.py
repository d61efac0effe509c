"""Runs a command that fails at a chosen change to its folder."""

import contextlib
import errno
import gc
import io
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import warnings
from unittest import mock

from tests import tiny

# Forked with these imported, and no device started, a process begins in a moment.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "transformers.models.auto.tokenization_auto",
        "circuitjax.cli.main",
        "circuitjax.api.attribute",
        "circuitjax.reports.draw",
    ]
)
_CHANGES = "os.rename", "os.mkdir", "os.remove", "os.rmdir"
_CHANGING_CALLS = "replace", "rename", "mkdir", "unlink", "rmdir"


class _Killed(BaseException):
    """Leaves a command at once."""


def run_here(command, out, fault=None, moment=0):
    """Like `run` with SIGKILL, in this process, whose kernels are then compiled only once.

    A copy of the folder at that moment has just what a kill leaves: no buffer is flushed, and
    nothing is cleaned up. The copy takes the folder's place when the command has unwound.
    """
    from circuitjax.cli.main import main

    changes, left = 0, out.with_suffix(".left")

    def watched(function):
        def call(path, *more, **options):
            nonlocal changes
            is_read = function.__name__ == "open" and (more or ["r"])[0] in ("r", "rb")
            if str(out) in str(path) and not is_read and not (fault and changes == moment):
                changes += 1
                if fault and changes == moment:
                    shutil.copytree(out, left) if out.exists() else left.mkdir()
                    raise _Killed
            return function(path, *more, **options)

        return call

    with contextlib.ExitStack() as stack:
        for module, name in (io, "open"), *((os, name) for name in _CHANGING_CALLS):
            stack.enter_context(mock.patch.object(module, name, watched(getattr(module, name))))
        stack.enter_context(mock.patch("circuitjax.runs.checkpoints.SAVE_EVERY_S", 0))
        stack.enter_context(mock.patch("circuitjax.reports.draw.ensure_report"))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        with contextlib.suppress(_Killed):
            main([*command, f"--out={out}"])
    errors = "".join(f"Warning: {each.message}\n" for each in caught)
    if not left.exists():
        return 0, errors, changes
    shutil.rmtree(out, ignore_errors=True)
    left.rename(out)
    return -signal.SIGKILL, errors, changes


def run(command, out, fault=None, moment=0):
    """In a process of its own. Returns the exit status, the error output, and how many changes."""
    log, changes = out.with_suffix(".log"), _CONTEXT.Value("i", 0, lock=False)
    arguments = command, str(out), fault, moment, str(log), changes
    process = _CONTEXT.Process(target=_main, args=arguments)
    with mock.patch.dict(os.environ, tiny.QUICK_COMPILES):
        process.start()
    process.join(300)
    process.kill()
    return process.exitcode, log.read_text(), changes.value


def _main(command, out, fault, moment, log, changes):
    from circuitjax.cli.main import main
    from circuitjax.reports import draw
    from circuitjax.runs import checkpoints

    gc.disable()  # Collecting garbage takes a share of a process that lives for seconds.

    def watch(event, details):
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in _CHANGES) and out in str(details[0]):
            changes.value += 1
            if changes.value == moment and fault == "disk":
                # From here on no file can grow, whether Python writes it or tensorstore.
                sys.stderr = open(os.dup(writing), "w")  # noqa: PTH123, SIM115
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, hard))
            elif changes.value == moment:
                os.kill(os.getpid(), getattr(signal, fault))

    (reading, writing), hard = os.pipe(), resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpoints.SAVE_EVERY_S, draw.ensure_report = 0, lambda folder: None
    sys.addaudithook(watch)
    try:
        main([*command, f"--out={out}"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        sys.stderr.flush()
        sys.stderr = sys.__stderr__
        os.set_blocking(reading, False)
        try:
            os.write(2, os.read(reading, 2**16))
        except OSError as error:
            assert error.errno == errno.EAGAIN
