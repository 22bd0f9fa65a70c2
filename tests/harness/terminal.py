"""Runs piste in a terminal, and answers its questions."""

import contextlib
import fcntl
import os
import pty
import subprocess
import termios
from functools import partial
from typing import NamedTuple

from .home import Home
from .system import wait_for


class Answer(NamedTuple):
    question_end: str
    text: str
    is_secret: bool = False


def run_in_terminal(home: Home, words: list[str], answers: list[Answer], code: int = 0) -> str:
    """Types each answer once its question has come. Returns all that the terminal has shown."""
    outer, inner = pty.openpty()
    process = subprocess.Popen(
        [home.binaries / "piste", *words],
        env=home.environment,
        cwd=home.folder,
        stdin=inner,
        stdout=inner,
        stderr=inner,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.set_blocking(outer, False)
    shown = bytearray()

    def has_shown(text: str | None) -> bool:
        has_ended = process.poll() is not None
        with contextlib.suppress(BlockingIOError):
            while part := os.read(outer, 65536):
                shown.extend(part)
        return has_ended or (text is not None and shown.decode(errors="replace").endswith(text))

    def is_ready_for(answer: Answer) -> bool:
        """A secret is typed only once the terminal no longer shows what is typed."""
        hides_input = not termios.tcgetattr(inner)[3] & termios.ECHO
        return has_shown(answer.question_end) and (process.poll() is not None or hides_input or not answer.is_secret)

    try:
        for answer in answers:
            wait_for(partial(is_ready_for, answer), f"the question '{answer.question_end}'")
            os.write(outer, f"{answer.text}\n".encode())
        wait_for(lambda: has_shown(None), "piste to end")
    finally:
        process.kill()
        os.close(outer)
        os.close(inner)
    if process.wait() != code:
        raise AssertionError(f"piste exited with {process.returncode}, not {code}:\n{shown.decode()}")
    return shown.decode()
