"""What `--log-dir` writes: every validation of every phase of a run, as CSV and for TensorBoard."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from common import csv_export
from engine.inputs import Inputs
from engine.network import Network
from engine.scoring import Prediction, accuracy


class CurveLog:
    """TensorBoard's file grows as the run goes. The CSV is written on closing, when its columns are known."""

    def __init__(self, folder: Path):
        from tensorboardX.event_file_writer import EventsWriter  # slow to import

        for stale in folder.glob("events.out.tfevents.*"):  # of this very run: the folder is named for its id
            stale.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        # Not SummaryWriter: Ctrl-C can leave the queue to its thread locked, and closing it then hangs.
        self.folder, self.board = folder, EventsWriter(str(folder / "events"))
        self.rows: list[dict[str, Any]] = []

    def measure(self, model: nn.Module, g: Inputs) -> dict[str, float]:
        """On the validation nodes: the means of the model's own columns, and each expert's accuracy."""
        if not isinstance(model, Network):  # a stage of a network that trains in stages
            return {}
        prediction = model.predict(g, g.val)
        columns = prediction.columns.items()
        figures = {name: column.mean().item() for name, column in columns if column.is_floating_point()}
        for name, part in prediction.parts.items():
            figures[f"val_acc_{name}"] = 100 * accuracy(Prediction(part), g.y_val).item()
        return figures

    def write(self, number: int, phase: str, step: int, row: dict[str, Any]) -> None:
        """Log one validation of the phase with this number and name. `step` counts epochs over all phases."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        figures = {name: value for name, value in row.items() if isinstance(value, float)}
        figures |= row.get("logged", {})
        self.rows.append({"phase": number, "name": phase, "epoch": row["epoch"], "step": step, **figures})
        for name, value in figures.items():
            self.board.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self.board.flush()

    def close(self) -> None:
        self.board.close()
        names = dict.fromkeys(name for row in self.rows for name in row)
        if columns := {name: np.array([row.get(name, np.nan) for row in self.rows]) for name in names}:
            csv_export.write_csv(self.folder / "curve.csv", columns)
