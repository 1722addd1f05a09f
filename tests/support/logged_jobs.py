"""Stand-ins for the benchmark's rows. Each runs in a new process, so this module imports nothing slow."""

import functools
import time

from bench.harness.side_by_side import wait_for_turn


def _logged(log, name, building):
    def write(what):
        with log.open("a") as file:
            print(name, what, file=file)

    time.sleep(building)
    write("is built")
    wait_for_turn()
    write("starts")
    time.sleep(0.1)
    wait_for_turn()
    write("ends")
    return name


def _failing(is_built):
    if is_built:
        wait_for_turn()
    raise RuntimeError("this row fails")


def logged_job(log, name, building):
    """It takes `building` seconds to build, and times two things."""
    return functools.partial(_logged, log, name, building)


def failing_job(is_built):
    return functools.partial(_failing, is_built)


def job_that_times_nothing():
    return "nothing"
