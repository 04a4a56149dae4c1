"""A run's history as a CSV file beside its logs, with a small JSON file that says which run it is."""

from itertools import count

import fsspec

from ..tracking.history import History
from ..tracking.jobs import Job

SUFFIX, JOB_SUFFIX = "_history.csv", "_run.json"


class HistoryFile:
    """Each measurement is appended and closed at once, so a kill loses none. No earlier row is ever overwritten."""

    def __init__(self, folder: str, prefix: str) -> None:
        self._files, self._folder = fsspec.core.url_to_fs(folder)
        self._stem = f"{self._folder}/{prefix.replace('/', '_')}"
        self._columns: list[str] = []

    def write(self, history: History, job: Job) -> None:
        """Add the latest measurement. The first call writes the whole run, which may have begun elsewhere."""
        latest = history.since(len(history.steps) - 1).table(with_definition=bool(history.num_outdated))
        if list(latest) == self._columns:
            with self._files.open(self._stem + SUFFIX, "ab") as file:
                file.write(latest.to_csv(index=False, header=False).encode())
            return
        self._start(history.table().to_csv(index=False).encode(), job)
        self._columns = list(latest)

    def _start(self, content: bytes, job: Job) -> None:
        files, path = self._files, self._stem + SUFFIX
        files.makedirs(self._folder, exist_ok=True)
        if files.exists(path) and not content.startswith(files.cat_file(path)):  # another run's, or rolled back
            number = next(number for number in count(1) if not files.exists(f"{path}.{number}"))
            for suffix in filter(lambda suffix: files.exists(self._stem + suffix), (SUFFIX, JOB_SUFFIX)):
                files.mv(self._stem + suffix, f"{self._stem}{suffix}.{number}")
        files.pipe_file(self._stem + JOB_SUFFIX, job.to_json().encode())
        files.pipe_file(f"{path}.partial", content)
        files.mv(f"{path}.partial", path)
