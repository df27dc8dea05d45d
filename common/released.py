"""What a stored record, checkpoint, tuned file or expert's recipe means by a setting that it lacks.

The table is frozen, so the defaults in the scripts are free to change. Never change a value here. For a new
setting, add the value that gives the behaviour from before it existed.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from common import methods

# fmt: off
TRAINING = {
    "normalise": False, "oversample": False, "lr": 0.01, "weight_decay": 5e-4, "optimiser": "adam",
    "epochs": 500, "patience": 100, "validate_every": 1, "select": "score", "metric": "accuracy",
    "precision": "float32",
}
NETWORKS = {
    "hidden": 64, "layers": 2, "dropout": 0.5, "batch_norm": False, "input_dropout": 0.0, "edge_dropout": 0.0,
    "heads": 8, "output_heads": 1, "penalise": "all", "hops": 10, "alpha": 0.1, "lpa_weight": 1.0,
    "omega_lr": 0.0, "hop_scale": 1.0, "attention_decay": 5e-4, "logit_dropout": 0.5, "boosting": "samme",
    "moe_experts": 8, "moe_top": 4, "moe_balance": 1.0, "min_similarity": 0.01, "layer_decay": 0.01,
    "views": 4, "node_dropout": 0.5, "consistency": 1.0, "sharpening": 0.5, "propagate": "hidden",
    "residual": False, "layer_norm": False, "weighted": False,
}
MEANINGS: dict[str, dict[str, Any]] = {
    "train_baseline": TRAINING | NETWORKS | {"model": "gcn"},
    "train_mowst": TRAINING | NETWORKS | {
        "dispersion": "both", "gate": "monotone", "gate_features": False, "gate_hidden": 0, "gate_layers": 0,
        "detach": False, "variant": "star", "strong": "gcn", "experts": "", "rounds": 20, "round_patience": 2,
        "trace": False, "mix": "probabilities", "frozen_dropout": False, "pretrain": "none",
        "pretrain_lr": 0.01, "pretrain_dropout": 0.5, "pretrain_select": "score", "expert_settings": "",
        "folds": 3, "gate_signals": False, "fall_back": False,
    },
    "train_dagcn": TRAINING | {
        "latent": 10, "cvae_hidden": 256, "cvae_steps": 500, "cvae_batch": 128, "cvae_passes": False,
        "cvae_lr": 0.01, "cvae_seed": 0, "likelihood": "auto", "vng": True, "virtual": "low-rank", "rank": 64,
        "draws": 4, "rng": True, "neighbours": 20, "similarity": "both", "binarise": False,
        "approximate": False, "hidden": 32, "dropout": 0.6, "sum_to_one": True, "init": "uniform",
        "erl": True, "tau": 0.5, "beta": 1.0, "agreement": 0.0, "agreement_form": "softmax",
        "fit_weight": False, "floor": 0.0, "hops": 1, "assembling": "joint", "weighted": False,
    },
    "train_tutor": TRAINING | {
        "unit_rows": False, "hidden": 32, "dropout": 0.5, "input_dropout": 0.5, "hops": 4, "hidden_hops": 0,
        "dsknn_share": 0.15, "neighbours": 10, "binarise": False, "approximate": False, "min_similarity": 0.0,
        "beta": 0.5, "tutoring": 0.5, "tau": 0.5, "balance": 0.0, "momentum": 0.9, "warm_up": 50,
    },
    "train_auto": TRAINING | {
        "experts": "", "expert_settings": "", "time_limit": 0.0, "budget": 90.0, "gate": False,
        "refit": False, "words": False,
    },
    "ooc": {"binarise": False, "cvae_passes": False, "approximate": False},
}
# fmt: on


def completed(method: str, stored: Mapping[str, Any], settings_class: type | None = None) -> dict[str, Any]:
    """`stored`, with the released meaning of each setting that it lacks.

    `method` is a method's name or a script's stem. Given a `settings_class`, only its fields are added.
    """
    meanings = MEANINGS[method if method in MEANINGS else methods.script_of(method)[0]]
    names = {field.name for field in fields(settings_class)} if settings_class else meanings.keys()
    lacking = {name: value for name, value in meanings.items() if name in names and name not in stored}
    return dict(stored) | lacking
