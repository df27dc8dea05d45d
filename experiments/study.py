"""One method's Optuna study, which workers share and which carries on after any interruption.

Trials are numbered from 0 to the budget, and each worker takes every n-th. A trial's number seeds its draw,
so one that was interrupted is simply made again.
"""

import math
import random
import shutil
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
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

FORMAT = 4  # of a study's folder
TRIALS = 30  # unless it is a grid
SEEDS = 2  # of each trial
STARTUP = 8  # trials before TPE: the starting settings, and then those with half of them drawn afresh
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
    trainer, naming = search_space.trainer_named(method)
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
    points: list[dict[str, Any]]  # of a grid. Without one, trial 0 is `start` itself and TPE draws the rest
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

    def ended(self) -> dict[int, FrozenTrial]:
        """The trials that ended, by number, within the budget: an earlier, longer search gives no edge."""
        ended = {
            trial.user_attrs["number"]: trial
            for trial in self.study.get_trials(deepcopy=False)
            if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)
            or (trial.state == TrialState.FAIL and "error" in trial.user_attrs)  # else it was interrupted
        }
        return {number: ended[number] for number in range(self.budget) if number in ended}

    def to_do(self) -> list[int]:
        """The trials that have not ended, and those that failed only for want of memory."""
        ended = self.ended()
        return [n for n in range(self.budget) if n not in ended or "unfit" in ended[n].user_attrs]

    def settings_of(self, params: dict[str, Any]) -> Any:
        return settings.create(self.trainer.settings_class, asdict(self.start) | params)

    def work(self, after_trial: Callable[[], None], worker: int = 0, workers: int = 1) -> None:
        for number in self.to_do():
            if number % workers == worker:
                self.run_trial(number)
                after_trial()

    def run_trial(self, number: int) -> None:
        fixed = self.points[number] if self.points else self.kept(number)
        tpe = optuna.samplers.TPESampler(seed=number, n_startup_trials=STARTUP, multivariate=False)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.study.sampler = optuna.samplers.PartialFixedSampler(fixed, tpe)
        self.study.optimize(partial(self.objective, number), n_trials=1)
        shutil.rmtree(self.folder / "unfinished" / str(number), ignore_errors=True)

    def kept(self, number: int) -> dict[str, Any]:
        """The starting values in the space that a trial keeps: all in trial 0, then half, then none."""
        start = asdict(self.start)
        names = [name for name, values in self.space.items() if search_space.holds(values, start[name])]
        if number:
            names = random.Random(number).sample(names, len(names) // 2) if number < STARTUP else []
        return {name: start[name] for name in names}

    def objective(self, number: int, trial: optuna.Trial) -> float:
        """The mean validation score of the seeds. A trial that fails, by a NaN loss say, still counts."""
        is_start = not (number or self.points)
        trial.set_user_attr("number", number)
        for name in self.kept(0) if is_start else self.space:  # TPE learns from the start too
            suggest(trial, name, self.space[name])

        scores: list[float] = []
        began, cpu_began, options = time.perf_counter(), time.process_time(), self.options
        try:
            s = self.settings_of(trial.params)
            for seed in self.graphs:
                if scores and self.prune:  # sums, not means: the pruner takes a trial's best figure so far
                    judge(trial, len(RUNGS) + len(scores), sum(scores))
                attempt = partial(self.score, trial, s, seed, not scores)
                scores.append(
                    memory.retrying(attempt, self.trainer.networks(s), options.device, options.memory)
                )
        except UserError as error:
            if isinstance(error, Unavailable | memory.OutOfMemory):  # the machine's fault, not the settings'
                if is_start:  # no winner can be trusted without the start to compare it with
                    raise
                trial.set_user_attr("unfit", True)
            trial.set_user_attr("error", str(error))
            return math.nan
        finally:
            trial.set_user_attr("seconds", time.perf_counter() - began)
            trial.set_user_attr("cpu_seconds", time.process_time() - cpu_began)
        trial.set_user_attr("scores", scores)
        return statistics.mean(scores)

    def score(self, trial: optuna.Trial, s: Any, seed: int, first: bool, mode: str) -> float:
        """One seed's validation score in %. `mode` is --memory."""
        state, graph = training.RunState(), self.graphs[seed]
        if not self.prune:  # it can go on from a checkpoint; the pruner would miss the epochs before one
            run = digest([trial.params, seed, self.options.device.type])
            state.folder = self.folder / "unfinished" / str(trial.user_attrs["number"]) / run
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


def suggest(trial: optuna.Trial, name: str, values: Any) -> None:
    if isinstance(values, list):
        trial.suggest_categorical(name, values)
    elif type(values["low"]) is int:
        trial.suggest_int(name, **values)
    else:
        trial.suggest_float(name, **values)


def judge(trial: optuna.Trial, step: int, value: float) -> None:
    with warnings.catch_warnings(
        action="ignore"
    ):  # a seed that is tried again in low memory repeats its steps
        trial.report(value, step)
    if trial.should_prune():
        raise optuna.TrialPruned
