"""``labkit run``: check the request, run the notebooks, and report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from labkit.course import catalog, files, report
from labkit.course.errors import UsageError
from labkit.course.parallel import jobs_for_the_course, side_by_side
from labkit.course.runner import Failure, Result, execute


def run_notebooks(
    names: Sequence[str],
    parameters: Mapping[str, object],
    *,
    output_dir: Path | None,
    junit: Path | None,
    cell_timeout: int,
    jobs: int | None = None,
) -> bool:
    """Run the notebooks that ``names`` mean, going on after a failure. True when all of them passed."""
    with catalog.runnable_course() as course:
        paths = catalog.select(names, course)
        labels = [path.name if path.parent == course else str(path) for path in paths]
        outputs = _prepare_outputs(paths, output_dir, junit)
        results: list[Result] = []
        work = [
            (label, partial(_run_one, path, label, output, parameters, cell_timeout))
            for path, label, output in zip(paths, labels, outputs, strict=True)
        ]
        # A user's own notebooks may depend on each other, and ranks on a GPU on having it to themselves.
        jobs = jobs or (1 if names or parameters.get("device", "cpu") != "cpu" else jobs_for_the_course())
        try:
            for result in side_by_side(work, jobs) if jobs > 1 else (run() for _, run in work):
                results.append(result)
                print(report.describe(result), flush=True)
        finally:
            if junit is not None:
                report.write_junit(results, labels[len(results) :], junit)
    print(report.summarise(results))
    return not any(result.failure for result in results)


def _run_one(
    path: Path, label: str, output: Path | None, parameters: Mapping[str, object], cell_timeout: int
) -> Result:
    try:
        notebook = files.load(path)
    except files.Unreadable as error:
        return Result(label, failure=Failure("Unreadable", str(error)))
    result = execute(notebook, name=label, cwd=path.parent, parameters=parameters, cell_timeout=cell_timeout)
    if output is not None:
        try:
            files.save(notebook, output)
        except OSError as error:
            result.failure = result.failure or Failure("NotSaved", f"cannot write {output}: {error.strerror}")
        else:
            if result.failure or output.name != path.name:
                result.notes.append(f"the executed copy is {output}")
    return result


def _prepare_outputs(paths: list[Path], output_dir: Path | None, junit: Path | None) -> Sequence[Path | None]:
    """Where each executed copy goes. Anything that cannot be written is refused now, not after the run."""
    if junit is not None:
        if junit.is_dir() or junit == output_dir:
            raise UsageError(f"--junit {junit} is a folder. Name a file, such as {junit / 'notebooks.xml'}.")
        if junit.suffix == ".ipynb" or files.is_one_of(junit, paths):
            raise UsageError(
                f"--junit {junit} is a notebook. Name a file for the report, such as report.xml."
            )
        files.make_writable(junit.parent, "Give --junit another place.")
    if output_dir is None:
        return [None] * len(paths)
    files.make_writable(output_dir, "Give --output-dir another place.")
    return files.output_paths(paths, output_dir)
