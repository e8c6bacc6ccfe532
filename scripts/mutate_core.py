"""Makes small changes to src/retain_grpo/core, one at a time, and prints those that the core's tests do not notice.

    python scripts/mutate_core.py [MODULE ...]        such as: schedule plan

The changes are those of mutmut's operators, and three more: min for max and the like, a keyword argument left out, and
a statement left out. `mutmut run` is not used, since it passes over properties, constants and the defaults of
dataclasses, where many of the core's rules are. Each mutant is compiled in a forked process, so no file is changed. It
faces the tests of tests/unit/core that run its lines, the quickest first, up to the first failure.

Some always survive: those that change nothing, or only speed, a random stream, a tolerance or a message's wording.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType

import coverage
import hypothesis
import libcst as cst
import pytest
from libcst import matchers
from libcst.metadata import WhitespaceInclusivePositionProvider
from mutmut.mutation import mutators

ROOT = Path(__file__).resolve().parents[1]
CORE = ROOT / "src/retain_grpo/core"
TESTS = ROOT / "tests/unit/core"
PYTEST_FLAGS = ["--noconftest", "--assert=plain", "-p", "no:cacheprovider"]
FORK = multiprocessing.get_context("fork")

OPPOSITES = {"min": "max", "minimum": "maximum", "fmin": "fmax", "any": "all", "ceil": "floor", "zeros": "ones"}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}
# Types, the wording of errors, and arguments that only check or preallocate.
LEFT_ALONE = matchers.Annotation() | matchers.Raise() | matchers.Assert() | matchers.Decorator()
LEFT_ALONE |= matchers.Subscript(value=matchers.Name("Literal"))
HINT = matchers.Arg(keyword=matchers.Name("strict") | matchers.Name("dtype") | matchers.Name("count"))


@dataclass(frozen=True)
class Mutant:
    """A module of the core with one change."""

    path: Path
    lines: range
    change: str
    source: str


def replacements(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """What a node may be changed to. mutmut's changes of a value to None are left out, since nearly all just crash."""
    for kind, operator in mutators.mutation_operators:
        if isinstance(node, kind) and operator not in (mutators.operator_assignment, mutators.operator_arg_removal):
            changes = list(operator(node))
            yield from changes[:1] if operator is mutators.operator_string else changes  # one misspelling is enough
    if isinstance(node, cst.Name) and node.value in OPPOSITES:
        yield cst.Name(OPPOSITES[node.value])
    if isinstance(node, cst.Call):  # leave a keyword argument out
        for argument in node.args:
            if argument.keyword and not matchers.matches(argument, HINT):
                yield node.with_changes(args=[other for other in node.args if other is not argument])
    is_call = isinstance(node, cst.Expr) and isinstance(node.value, cst.Call)
    stores = isinstance(node, cst.Assign) and isinstance(node.targets[0].target, cst.Attribute | cst.Subscript)
    if is_call or stores:
        yield cst.Pass()


def mutable_nodes(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The node and all that it holds, apart from what is left alone."""
    if not matchers.matches(node, LEFT_ALONE | HINT):
        yield node
        for child in node.children:
            yield from mutable_nodes(child)


def mutants_of(path: Path) -> Iterator[Mutant]:
    """Every mutant of one module."""
    source = path.read_text()
    line_starts = [0, 0, *accumulate(map(len, source.splitlines(keepends=True)))]  # lines count from 1
    parsed = cst.MetadataWrapper(cst.parse_module(source))
    spans = parsed.resolve(WhitespaceInclusivePositionProvider)
    for node in mutable_nodes(parsed.module):
        for replacement in replacements(node):
            span = spans[node]
            start = line_starts[span.start.line] + span.start.column
            end = line_starts[span.end.line] + span.end.column
            code = parsed.module.code_for_node(replacement)
            change = " ".join(f"{source[start:end]} => {code}".split())
            place = f"{path.name}:{span.start.line}:{span.start.column + 1}"
            lines = range(span.start.line, span.end.line + 1)
            yield Mutant(path, lines, f"{place}  {change}", source[:start] + code + source[end:])


@dataclass
class Baseline:
    """What the tests do on the unchanged core. It is the pytest plugin that measures this."""

    seconds: dict[str, float] = field(default_factory=dict)  # of CPU, for each test
    tests_by_line: dict[Path, dict[int, list[str]]] = field(default_factory=dict)  # "" stands for the import
    libraries: list[str] = field(default_factory=list)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        coverage.Coverage.current().switch_context(item.nodeid)
        began = time.process_time()
        yield
        self.seconds[item.nodeid] = time.process_time() - began

    def tests_of(self, mutant: Mutant) -> dict[str, float]:
        """The tests that run the mutant's lines, with their seconds. Any test may depend on what an import runs."""
        tests = {test for line in mutant.lines for test in self.tests_by_line[mutant.path].get(line, [])}
        return {test: seconds for test, seconds in self.seconds.items() if test in tests or "" in tests}


def measure_baseline() -> Baseline:
    """Run the tests once, under coverage. This imports the core, so it needs a process of its own."""
    baseline = Baseline()
    tracer = coverage.Coverage(data_file=None, include=f"{CORE}/*")
    with tracer.collect():
        status = pytest.main([*PYTEST_FLAGS, "-q", str(TESTS)], plugins=[baseline])
    for path in CORE.glob("*.py"):
        baseline.tests_by_line[path] = tracer.get_data().contexts_by_lineno(str(path))
    if status != pytest.ExitCode.OK or not any(baseline.tests_by_line.values()):
        sys.exit(f"The tests must pass first, and must import the core from {CORE}.")
    for name, module in list(sys.modules.items()):
        if "site-packages" in (vars(module).get("__file__") or ""):
            baseline.libraries.append(name)
    return baseline


@dataclass
class QuickestFirst:
    """The pytest plugin that runs these tests alone, and ends the process if one of them seems to loop for ever."""

    seconds: dict[str, float]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        chosen = [item for item in items if item.nodeid in self.seconds]
        items[:] = sorted(chosen, key=lambda item: self.seconds[item.nodeid])

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        signal.setitimer(signal.ITIMER_PROF, 1 + 5 * self.seconds[item.nodeid])

    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> None:
        if call.excinfo:
            os._exit(1)  # writing the report would take longer than most tests


def run_tests_on(mutant: Mutant, tests: dict[str, float]) -> None:
    """Make this process import the mutant in place of its module, run the tests, and exit with 0 if they pass."""
    unchanged_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if loader.path == str(mutant.path):
            return compile(mutant.source, loader.path, "exec")
        return unchanged_code(loader, name)

    SourceFileLoader.get_code = get_code
    files = sorted({test.partition("::")[0] for test in tests})
    os._exit(pytest.main([*PYTEST_FLAGS, "-p", "no:terminal", *files], plugins=[QuickestFirst(tests)]))


def survives(mutant: Mutant, tests: dict[str, float]) -> bool:
    """Whether all of these tests pass on the mutant."""
    if not tests:
        return True
    process = FORK.Process(target=run_tests_on, args=(mutant, tests))
    process.start()
    process.join()
    return process.exitcode == 0


def prepare() -> Baseline:
    """Measure the baseline, and import the libraries that the tests use, so that no mutant has to."""
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT / "src"))
    sys.dont_write_bytecode = False  # or every mutant's process would compile the core and the tests again
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    hypothesis.settings.register_profile(
        "mutants", derandomize=True, deadline=None, max_examples=10, database=None, phases=[hypothesis.Phase.generate]
    )
    hypothesis.settings.load_profile("mutants")
    with ProcessPoolExecutor(1, FORK) as pool:
        baseline = pool.submit(measure_baseline).result()
    for name in baseline.libraries:
        importlib.import_module(name)
    gc.disable()
    # If the tests failed in this setting with no change at all, every mutant would seem to be noticed.
    if not survives(Mutant(CORE / "bank.py", range(0), "none", (CORE / "bank.py").read_text()), baseline.seconds):
        sys.exit("The tests fail on the unchanged core when they run quickest first.")
    return baseline


def main() -> None:
    modules = sorted(path.stem for path in CORE.glob("[!_]*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=modules, metavar="MODULE", help=", ".join(modules))
    mutants = [mutant for name in parser.parse_args().modules for mutant in mutants_of(CORE / f"{name}.py")]
    baseline = prepare()
    survivors = 0
    for mutant in mutants:
        if survives(mutant, baseline.tests_of(mutant)):
            survivors += 1
            print(mutant.change, flush=True)
    print(f"{survivors} of {len(mutants)} mutants survived.")


if __name__ == "__main__":
    main()
