"""Failures that the user can fix, and how a script reports them: one line, no traceback."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from functools import cache
from typing import NoReturn

UNAVAILABLE = 3  # exit status that run_all.sh reads as "skipped"


class UserError(Exception):
    """The message names the cause and the fix."""

    status = 1


class Unavailable(UserError):
    """A graph that cannot be had, or a run that does not fit this machine."""

    status = UNAVAILABLE


def note(message: str) -> None:
    """Tell the user something. Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)


note_once = cache(note)


def printable(text: str) -> str:
    """A user's text on one line, without control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def run_script(main: Callable[[], int | None]) -> NoReturn:
    """Call a script's `main` and exit. Bugs keep their traceback; bad input and a bad disk do not."""
    try:
        status = main() or 0
        sys.stdout.flush()
    except UserError as error:
        note("error: " + " ".join(str(error).splitlines()))
        status = error.status
    except BrokenPipeError:  # the reader left, as `| head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        note(f"error: {where}{error.strerror or error}. Check the path, its permissions and the free space.")
        status = 1
    except MemoryError:
        note("error: out of memory. Close other programs, or use a smaller graph or model.")
        status = 1
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C would interrupt the exit, noisily
        note("interrupted: finished work is kept, and the same command carries on from it.")
        status = 130
    atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)  # as would a first one that comes so late
    sys.exit(status)
