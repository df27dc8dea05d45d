"""Write engine/replayable.txt: the fingerprints of the methods that a GPU replays by default.

    python -m experiments.replayable

Run it after changing a method, if its step still does the same in every epoch. CI asks for it.
"""

from baselines import MODELS
from common import methods
from engine.cuda_graphs import KNOWN
from engine.trainer import trainer_for
from extensions.frozen_experts import EXPERTS
from reports import table_files


def listing() -> str:
    tables = {table for stage in table_files.stages().values() for table in stage.tables}
    planned = {cell.method for table in tables for cell in table_files.ours(table).cells.values()}
    scripts = [name.removeprefix("train_") for name in methods.SCRIPTS[2:]]
    names: dict[str, str] = {}  # by fingerprint; the variants of Mowst share one
    for method in [*MODELS, *scripts, *(f"mowst-{name}" for name in EXPERTS), *sorted(planned - {"ooc"})]:
        trainer, selecting = trainer_for(method)
        names.setdefault(trainer.code(trainer.settings_class(**selecting)), method)
    return "".join(f"{code} {method}\n" for code, method in names.items())


if __name__ == "__main__":
    KNOWN.write_text(listing(), encoding="utf-8")
