"""The text files that a Monitor and a logger keep open. Each start of the script would begin them anew."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import CSVOutputFormat

from harness.util.trees import State


class LogFiles:
    def __init__(self, logger: Any, owners: Iterable[Any]) -> None:
        """Finds the files of `logger`, and of each Monitor among `owners`, the envs' wrappers and layers."""
        writers = [vars(owner).get("results_writer") for owner in owners]
        self._files = [writer.file_handler for writer in writers if writer]
        self._tables = [each for each in logger.output_formats if isinstance(each, CSVOutputFormat)]
        for output in logger.output_formats:
            if hasattr(output, "file") and getattr(output, "own_file", True):
                self._files.append(output.file)

    def save(self) -> State:
        texts = []
        for file in self._files:
            if not file.closed:
                file.flush()
            path = Path(file.name)
            texts.append(path.read_bytes().decode(file.encoding) if path.is_file() else "")
        return {"texts": texts, "columns": [list(table.keys) for table in self._tables]}

    def load(self, state: State) -> None:
        for file, text in zip(self._files, state["texts"], strict=False):
            if not file.closed:
                file.seek(0)
                file.truncate()
                file.buffer.write(text.encode(file.encoding))
                file.flush()
        for table, columns in zip(self._tables, state["columns"], strict=False):
            table.keys = list(columns)
