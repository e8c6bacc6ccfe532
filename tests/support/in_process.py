"""Grading with no worker processes."""

from concurrent.futures import Future


class InProcess:
    """Stands in for the worker processes, which take a second or more to start. tests/contract runs the real ones."""

    def __init__(self, *_, **__):
        self.stop = self.join = lambda: None

    def schedule(self, function, arguments, timeout):
        future = Future()
        future.set_result(function(*arguments))
        return future
