"""Processes of other users, who have numbers and no accounts."""

import encodings.ascii  # noqa: F401  filelock loads it late, when a fork can no longer read it.
import multiprocessing
import os

ALICE, BOB, CAROL = 61001, 61002, 61003


class Process:
    """Calls a function as another user. It forks, since another user may not be able to read the interpreter.

    The function gets `tell`, to send something back. What it returns or raises is sent last.
    """

    def __init__(self, uid, function, home):
        context = multiprocessing.get_context("fork")
        self._pipe, self._theirs = context.Pipe()
        self._process = context.Process(target=self._run, args=(uid, function, home))
        self._process.start()
        self._theirs.close()

    def _run(self, uid, function, home):
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
        os.umask(0o077)
        home.mkdir(exist_ok=True)
        os.environ |= {"HOME": str(home), "HARNESS_CACHE": str(home / "cache")}
        try:
            self._theirs.send(function(self._tell))
        except Exception as error:
            self._theirs.send(f"{type(error).__name__}: {error}")

    def _tell(self, value, *, pause=False):
        self._theirs.send(value)
        if pause:
            self._theirs.recv()

    def hear(self):
        return self._pipe.recv()

    def go_on(self):
        self._pipe.send(None)
        return self.hear()

    def kill(self):
        self._process.kill()
        self._process.join()
