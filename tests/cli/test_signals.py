"""Ctrl-C stops a command wherever its exception is raised."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, os, signal, sys, time
from circuitjax.cli import binary

signal.signal(signal.SIGINT, signal.default_int_handler)
binary._GRACE_S = 0.5

def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)

def in_the_collector():
    gc.callbacks.append(interrupt)
    gc.collect()

def caught():
    try:
        interrupt()
    except SystemExit:
        pass

def turned_into_another_error():
    try:
        interrupt()
    except SystemExit:
        raise ImportError("initialization failed")

def work(values):
    globals()[sys.argv[1]]()
    time.sleep(20)

binary.run("", lambda values: None, work, [])
"""


@pytest.mark.parametrize("place", ["in_the_collector", "caught", "turned_into_another_error"])
def test_ctrl_c_always_stops(place):
    result = subprocess.run([sys.executable, "-c", PROGRAM, place], capture_output=True, text=True)
    assert result.returncode == 130 and "Traceback" not in result.stderr, result.stderr
    assert "Interrupted" in result.stderr
