"""Turns verl's log and metrics into a few readable lines."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from retain_grpo.util.errors import RetainError

_COLOURS_AND_ACTOR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\(\w+ pid=\d+[^)]*\) ?")
_ERROR = re.compile(r"^(retain-grpo: |Could not |Error |[\w.]*(Error|Exception)\b)")


class _Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def new_lines(self) -> Iterator[str]:
        if self._path.exists():
            with self._path.open("rb") as stream:
                stream.seek(self._offset)
                whole, newline, _ = stream.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            yield from whole.decode(errors="replace").splitlines()


class Progress:
    """Prints the progress of a run in `folder`. Make it before the launch: it reads only what is written later."""

    def __init__(self, folder: Path) -> None:
        self.log = folder / "verl.log"
        # verl's file logger empties its file at each launch.
        metrics = folder / f"metrics_{len(list(folder.glob('metrics_*.jsonl'))) + 1}.jsonl"
        self.variables = {"VERL_FILE_LOGGER_PATH": str(metrics)}
        self._log = _Tail(self.log)
        self._metrics = _Tail(metrics)
        self._shown = ""
        self._lines: list[str] = []

    def follow(self, process: "subprocess.Popen[str]") -> None:
        """Report on main_ppo until it ends. It must write to `log`, and have `variables` in its environment."""
        while process.poll() is None:
            time.sleep(0.3)
            self._show_news()
        self._show_news()
        if process.returncode:
            raise RetainError(
                f"{self._cause_of_failure()}\nverl stopped with status {process.returncode}. Full log: {self.log}"
            )

    def _show_news(self) -> None:
        for raw in self._log.new_lines():
            line = _COLOURS_AND_ACTOR.sub("", raw).strip()
            self._lines = [*self._lines[-400:], line]
            if ours := re.search(r"retain-grpo (INFO|WARNING): (.*)", line):
                self._show(ours[2] if ours[1] == "INFO" else f"Warning: {ours[2]}")
        for record in map(json.loads, self._metrics.new_lines()):
            data = record["data"]
            if "critic/score/mean" in data:
                reward = data["critic/score/mean"]
                mastered = data.get("retain/mastered_share")
                self._show(
                    f"step {record['step']:3}  reward {float('nan') if reward is None else reward:.3f}"
                    + ("" if mastered is None else f"  mastered {mastered:4.0%}")
                    + f"  {data['timing_s/step']:.1f} s"
                )

    def _cause_of_failure(self) -> str:
        """The last error in the log, without its traceback."""
        starts = [number for number, line in enumerate(self._lines) if _ERROR.match(line)]
        first = starts[-1] if starts else max(0, len(self._lines) - 5)
        lines = [line for line in self._lines[first : first + 8] if line and "HYDRA_FULL_ERROR" not in line]
        return "\n".join(lines).removeprefix("retain-grpo: ").removeprefix("retain_grpo.util.errors.RetainError: ")

    def _show(self, line: str) -> None:
        if line != self._shown:
            print(line, file=sys.stderr, flush=True)
        self._shown = line
