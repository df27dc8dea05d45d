"""One method's Optuna study, which workers share and which carries on after any interruption.

A search has `budget` slots, and each worker takes every n-th. A slot whose trial was interrupted gets another
trial, which takes over its settings, its finished seeds and its last checkpoint. A trial that does not fit
in memory leaves its slot open too: TPE draws other settings, and a grid's point waits for the next command.
"""

import math
import random
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from common import runs, settings
from common.errors import Unavailable, UserError
from common.files import digest
from data.graph import UNLABELLED, Graph
from engine import memory, presets, runner, training
from engine.trainer import Trainer
from experiments import search_space
from experiments.search_space import Space

FORMAT = 3  # of a study's folder
TRIALS = 30  # unless it is a grid
SEEDS = 2  # of each trial
STARTUP = 8  # trials before TPE: the starting settings, and then those with half of them drawn afresh
DRAWS = 5  # for one slot in one command, while none fits in memory
RUNGS = [100 * 2**n for n in range(10)]  # epochs of the first seed at which a trial may be pruned
optuna.logging.set_verbosity(optuna.logging.ERROR)


def without_test(graph: Graph) -> Graph:
    """The graph without its test nodes and their labels, so that a test score cannot be computed."""
    y, known = np.full_like(graph.y, UNLABELLED), np.concatenate([graph.train, graph.val])
    y[known] = graph.y[known]
    return replace(graph, y=y, test=graph.test[:0])


def define(
    method: str,
    graphs: dict[int, Graph],
    options: runner.Options,
    varied: Path | Space,
    *,
    held: Mapping[str, Any] | None = None,
    preset: str | None = None,
    grid: bool = False,
    trials: int | None = None,
    prune: bool = True,
) -> "Search":
    """One method's search over `graphs`, by seed. It starts from `preset`, or from a plain run's settings.

    The settings in `held` are fixed, whatever a file of spaces says of them.
    """
    if method == "auto":  # its weights are fitted to the very nodes that would score its trials
        raise UserError(
            "Auto needs no search, as it weighs its experts on validation itself. Run train_auto.py, or "
            "search one expert's method, such as gcn, and pass the winner to its --expert-settings."
        )
    trainer, naming = search_space.trainer_of(method)
    graph, given = next(iter(graphs.values())), {**naming, **(held or {})}
    start = presets.resolve(trainer, graph, preset, given).settings
    method = trainer.method_name(start)
    if isinstance(varied, Path):
        space = search_space.read(varied, search_space.kind_of(method), method, start, held or {})
    else:
        space = search_space.checked(varied, method, start)
        for name in varied.keys() - space.keys():
            raise UserError(f"{name} has no effect on {method} with these settings. Vary another.")
    if fixed := search_space.constants(space):
        start = presets.resolve(trainer, graph, preset, given | fixed).settings

    points = search_space.grid(space) if grid else []
    budget = trials or len(points) or TRIALS
    if grid and budget > len(points):
        raise UserError(
            f"the grid of {method} has only {len(points)} points. Lower --trials, or leave it out."
        )
    blind = {seed: without_test(graph) for seed, graph in graphs.items()}
    return Search(method, trainer, start, space, points, budget, prune and not grid, blind, options)


@dataclass
class Search:
    method: str
    trainer: Trainer
    start: Any  # the settings that a trial changes
    space: Space
    points: list[dict[str, Any]]  # of a grid. Without one, slot 0 is `start` itself and TPE draws the rest
    budget: int
    prune: bool
    graphs: dict[int, Graph]  # by seed, from `without_test`
    options: runner.Options

    @cached_property
    def folder(self) -> Path:
        """The study's folder, named for all that a score depends on: an edited script starts anew."""
        tasks = {seed: graph.task_hash for seed, graph in self.graphs.items()}
        code, name = self.trainer.code(self.start), next(iter(self.graphs.values())).name
        weights = [
            graph.arcs_hash for graph in self.graphs.values() if getattr(self.start, "weighted", False)
        ]
        plan = [list(self.space.items()), bool(self.points), self.prune]
        key = [FORMAT, asdict(self.start), plan, tasks, weights, code]
        return self.options.out / "search" / f"{runs.safe(name)}-{runs.safe(self.method)}-{digest(key)}"

    @cached_property
    def study(self) -> optuna.Study:
        """The study, in a journal file, which unlike SQLite is safe on a cluster's file system."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / "study.jsonl"
        try:
            study = optuna.create_study(
                storage=JournalStorage(JournalFileBackend(str(path))),
                pruner=optuna.pruners.MedianPruner(n_min_trials=3),
                study_name=self.method,
                direction="maximize",
                load_if_exists=True,
            )
            study.set_user_attr("space", self.space)  # a line cut short by a full disk shows on a write
        except (ValueError, KeyError, TypeError, AssertionError):
            raise UserError(f"{path} is damaged. Delete its folder to start this search again.") from None
        return study

    def attempts(self) -> dict[int, list[FrozenTrial]]:
        """The trials of each slot, oldest first."""
        trials = [trial for trial in self.study.get_trials(deepcopy=False) if "slot" in trial.user_attrs]
        return runs.grouped(trials, key=lambda trial: trial.user_attrs["slot"])

    def ended(self) -> dict[int, FrozenTrial]:
        """Each slot's finished trial, within the budget: an earlier, longer search gives no edge."""
        return {
            slot: trial
            for slot, trials in sorted(self.attempts().items())
            for trial in trials
            if slot < self.budget
            and (trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or "error" in trial.user_attrs)
        }

    def unfit(self) -> list[FrozenTrial]:
        """The trials that did not fit in memory. They use none of the budget."""
        within = (trials for slot, trials in sorted(self.attempts().items()) if slot < self.budget)
        return [trial for trials in within for trial in trials if "unfit" in trial.user_attrs]

    def settings_of(self, params: dict[str, Any]) -> Any:
        return settings.create(self.trainer.settings_class, asdict(self.start) | params)

    def work(self, after_trial: Callable[[], None], worker: int = 0, workers: int = 1) -> None:
        for slot in range(worker, self.budget, workers):
            for _ in range(1 if self.points else DRAWS):
                if slot in self.ended():
                    break
                self.try_slot(slot)
                after_trial()

    def try_slot(self, slot: int) -> None:
        before = self.attempts().get(slot, [])
        unfit = [trial for trial in before if "unfit" in trial.user_attrs]
        earlier = before[-1] if before and before[-1] not in unfit else None
        seed = (slot + len(unfit) * 2**20) % 2**32  # so that an interruption changes nothing
        known = self.points[slot] if self.points else earlier.params if earlier else self.kept(slot, seed)
        tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP, multivariate=False)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.study.sampler = optuna.samplers.PartialFixedSampler(known, tpe)
        self.study.optimize(partial(self.objective, slot=slot, known=known, earlier=earlier), n_trials=1)
        shutil.rmtree(self.checkpoints(slot), ignore_errors=True)

    def kept(self, slot: int, seed: int) -> dict[str, Any]:
        """The starting values in the space that a trial keeps: all in slot 0, then half, then none."""
        start = asdict(self.start)
        names = [name for name, values in self.space.items() if search_space.holds(values, start[name])]
        if slot:
            names = random.Random(seed).sample(names, len(names) // 2) if slot < STARTUP else []
        return {name: start[name] for name in names}

    def checkpoints(self, slot: int) -> Path:
        return self.folder / "unfinished" / str(slot)

    def suggest(self, trial: optuna.Trial, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(values := self.space[name], list):
                trial.suggest_categorical(name, values)
            elif type(values["low"]) is int:
                trial.suggest_int(name, **values)
            else:
                trial.suggest_float(name, **values)

    def objective(
        self, trial: optuna.Trial, slot: int, known: dict[str, Any], earlier: FrozenTrial | None
    ) -> float:
        """The mean validation score of the seeds. A trial that fails, by a NaN loss say, uses its slot."""
        self.suggest(trial, self.space if slot or self.points else known)  # TPE learns from the start too
        scores, seconds = earlier.user_attrs["progress"] if earlier else ([], 0.0)
        for step, value in earlier.intermediate_values.items() if earlier else ():
            trial.report(value, step)
        trial.set_user_attr("progress", (scores, seconds))
        trial.set_user_attr(
            "cpu_seconds", cpu_seconds := earlier.user_attrs["cpu_seconds"] if earlier else 0.0
        )
        trial.set_user_attr("slot", slot)  # last, so that a trial with a slot has all that a successor needs

        began, device, mode = time.perf_counter(), self.options.device, self.options.memory
        cpu_began = time.process_time() - cpu_seconds
        try:
            s = self.settings_of(trial.params)
            for seed in list(self.graphs)[len(scores) :]:
                if scores and self.prune:  # sums, not means: the pruner takes a trial's best figure so far
                    judge(trial, len(RUNGS) + len(scores), sum(scores))
                # A checkpoint holds the random state of its own kind of device.
                checkpoints = self.checkpoints(slot) / f"{seed}-{device.type}"
                attempt = partial(self.score, trial, s, seed, checkpoints, not scores)
                try:
                    scores = [*scores, memory.retrying(attempt, self.trainer.networks(s), device, mode)]
                finally:
                    trial.set_user_attr("progress", (scores, seconds + time.perf_counter() - began))
                    trial.set_user_attr("cpu_seconds", time.process_time() - cpu_began)
        except (Unavailable, memory.OutOfMemory) as error:  # the machine's fault, not the settings'
            if not (slot or self.points):  # no winner can be trusted without the start to compare it with
                raise
            shutil.rmtree(self.checkpoints(slot), ignore_errors=True)  # first, as other settings come next
            trial.set_user_attr("unfit", str(error))
            return math.nan
        except UserError as error:
            trial.set_user_attr("error", str(error))
            return math.nan
        return statistics.mean(scores)

    def score(
        self, trial: optuna.Trial, s: Any, seed: int, checkpoints: Path, first: bool, mode: str
    ) -> float:
        """One seed's validation score in %. `mode` is --memory."""
        state, graph = training.RunState(checkpoints), self.graphs[seed]
        best, before, rung = 0.0, 0, 0

        def watch(epochs: int, score: float) -> None:
            nonlocal best, before, rung
            if state.phases <= self.trainer.preliminary_phases(s):
                return
            if state.phases == self.trainer.preliminary_phases(s) + 1:
                before = state.epochs
            best = max(best, score)
            if reached := [n for n in range(rung, len(RUNGS)) if epochs - before >= RUNGS[n]]:
                rung = reached[-1] + 1
                judge(trial, reached[-1], best)

        if first and self.prune and s.select != "train-loss":  # which scores the training nodes
            state.watch = watch
        with training.tracking(state):
            g, model, _ = runner.train(self.trainer, graph, s, seed, replace(self.options, memory=mode))
        with torch.no_grad():
            return runner.score(model.eval().predict(g), graph.y, graph.val, s.metric, {})["score"]


def judge(trial: optuna.Trial, step: int, value: float) -> None:
    with warnings.catch_warnings(action="ignore"):  # an interrupted trial may have reported this step
        trial.report(value, step)
    if trial.should_prune():
        raise optuna.TrialPruned
