"""A method's name, such as gcn or mowst-star-sage: which script trains it, and what of it is ours."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# All that a stored file may name.
SCRIPTS = ("train_baseline", "train_mowst", "train_dagcn", "train_tutor", "train_auto")


def mixture(method: str) -> tuple[str | None, list[str]]:
    """The variant and the experts that a name of train_mowst.py's lists. Any other name has no variant."""
    parts = re.fullmatch("mowst-(alone-|average-|star-|joint-|held-out-|)(.+)", method)
    return (parts[1], parts[2].split("+")) if parts else (None, [])


def recorded(method: str) -> str:
    """The name in records: a user's class goes by its file's name, however the path was spelt."""
    for name in mixture(method)[1] or [method]:
        method = method.replace(name, Path(name).name) if ".py:" in name else method
    return method


def script_of(method: str) -> tuple[str, dict[str, str]]:
    """The script's stem, and the settings that select the method in it."""
    if f"train_{method}" in SCRIPTS[1:]:
        return f"train_{method}", {}
    variant, experts = mixture(method)
    if variant is None:
        return "train_baseline", {"model": method}
    chosen = {"experts": ",".join(experts)} if len(experts) > 1 else {"strong": experts[0]}
    return "train_mowst", {**chosen, "variant": variant.removesuffix("-") or "in-turn"}


def additions(method: str, settings: Mapping[str, Any]) -> list[str]:
    """Our options that a run has switched on. Such a run never fills the row of the plain method."""
    switched_on = {}
    if method == "dagcn":
        switched_on = {
            "floor": settings.get("floor", 0) > 0,
            "hops": settings.get("hops", 1) > 1,
            "held-out weights": settings.get("assembling") == "held-out",
        }
    elif method == "auto":
        switched_on = {"validation labels": settings.get("refit", False), "gate": settings.get("gate", False)}
    elif (variant := mixture(method)[0]) is not None:
        switched_on = {
            "logistic gate": settings.get("gate") == "logistic" and variant != "held-out-",
            "OOC signals": settings.get("gate_signals", False),
        }
    switched_on["oversampling"] = settings.get("oversample", False)
    switched_on |= {name: settings.get("precision") == name for name in ("tf32", "bf16")}
    return [name for name, on in switched_on.items() if on]
