"""Random operations on a mount and behind its back, against a dict and NumPy arrays."""

import sys
from collections import deque
from collections.abc import Iterator
from random import Random

from scripts.scenarios.harness import Check, Trial, scenario
from scripts.scenarios.model_arrays import ArrayModel
from scripts.scenarios.model_files import FileModel
from scripts.scenarios.outsider import empty_store
from scripts.scenarios.rig import mounted

# Others' changes show at once only with no TTL. With a long one, our own must show all the same.
SETTINGS = [("GCS", 0), ("GCS", 3600), ("local", 0), ("local", 3600)]
STEPS_BETWEEN_AUDITS = 50


@scenario
def model(trial: Trial) -> Iterator[Check]:
    """Random file and array operations, with outside writers, against a dict and NumPy."""
    steps = trial.size(1000, 60)
    for kind, ttl in trial.size(SETTINGS, [SETTINGS[1], SETTINGS[2]]):
        with empty_store(trial, kind) as store:
            random = Random(f"{trial.seed} {kind} {ttl}")
            root = trial.folder / "mnt"
            models = FileModel(root, store, random), ArrayModel(root, store, random)
            with mounted(trial, store, "--allow-writes", f"--ttl={ttl}") as mount:
                found = first_difference(models, random, steps, outsiders=not ttl)
            yield Check.none(f"{kind}, TTL {ttl}: differences in {steps:,} steps", found)
    yield mount.log_check()


def first_difference(
    models: tuple[FileModel, ArrayModel], random: Random, steps: int, outsiders: bool
) -> list[str]:
    operations = [
        operation
        for each in models
        for operation in (*each.operations, *(each.outside_operations if outsiders else ()))
    ]
    history: deque[str] = deque(maxlen=12)
    for step in range(1, steps + 1):
        operation = random.choice(operations)
        history.append(f"{step}: {operation.__name__}")
        try:
            history[-1] += f" {operation()}"
            if step % STEPS_BETWEEN_AUDITS == 0 or step == steps:
                history.append("audit")
                for each in models:
                    each.audit()
        except Exception as error:
            print("  The last steps:", *history, sep="\n    ", file=sys.stderr)
            return [f"{history[-1]}: {type(error).__name__}: {error}"]
    return []
