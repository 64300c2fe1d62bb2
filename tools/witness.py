"""An IPython start-up file for `matrix.py`: logs each failure that a lab really shows, and its cell."""


def _witness() -> None:
    import json
    import os
    import re
    from typing import Any

    from IPython import get_ipython

    import labkit

    shell, reproduce, compare, timeline = get_ipython(), labkit.reproduce, labkit.compare, labkit.timeline
    cell = [""]
    shell.events.register("pre_run_cell", lambda info: cell.__setitem__(0, info.raw_cell))

    def log(key: str, shown: str) -> None:
        with open(os.environ["WITNESS_LOG"], "a") as file:
            print(json.dumps([cell[0], key, shown]), file=file)

    def witnessed_reproduce(*args: Any, **options: Any) -> Any:
        failure = reproduce(*args, **options)
        words = re.sub(r"\b\d+\b", "N", failure.message.partition("\n")[0].replace("`", ""))
        words = words if len(words) <= 70 else words[:70].rpartition(" ")[0] + " ..."
        log(
            str(options.get("match") or failure.kind),
            f"`{words}`" if failure.kind == "exception" else failure.kind,
        )
        return failure

    def witnessed_compare(*args: Any, **options: Any) -> Any:
        diff = compare(*args, **options)
        if diff.first:
            log(diff.first.verdict, f"silent: `{diff.first.verdict}`")
        return diff

    def witnessed_timeline(*args: Any, **options: Any) -> Any:
        trace = timeline(*args, **options)
        if trace.failure and trace.failure.kind == "deadlock":
            log("deadlock", "deadlock")
        return trace

    vars(labkit).update(reproduce=witnessed_reproduce, compare=witnessed_compare, timeline=witnessed_timeline)


_witness()
