"""A progress bar for work in several steps, which count rows, bytes or objects."""

from rich.progress import BarColumn, ProgressColumn, Task
from rich.text import Text

from arrayfs.core.base.limits import human_size
from arrayfs.core.datasets.progress import Meter
from arrayfs.daemon.commands.progress import progress_of


class _Amount(ProgressColumn):
    def render(self, task: Task) -> Text:
        amounts = [task.completed] if task.total is None else [task.completed, task.total]
        if (unit := task.fields["unit"]) == "bytes":
            return Text(" of ".join(map(human_size, amounts)))
        return Text(" of ".join(f"{amount:,.0f}" for amount in amounts) + f" {unit}")


class Bar(Meter):
    def __init__(self) -> None:
        self.progress = progress_of("{task.description}", BarColumn(), _Amount())

    def begin(self, step: str, total: int | None, unit: str) -> None:
        for task in self.progress.task_ids:
            self.progress.remove_task(task)
        self._task = self.progress.add_task(step, total=total, unit=unit)

    def advance(self, amount: int) -> None:
        self.progress.advance(self._task, amount)
