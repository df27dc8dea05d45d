"""Every way of training, shortened to a few epochs, and what must repeat between two runs of one."""

import train_baseline
import train_dagcn
import train_mowst
import train_tutor

TINY_CVAE = ["--cvae-steps", 5, "--cvae-hidden", 16, "--rank", 8, "--neighbours", 5, "--validate-every", 2]
METHODS = {
    "gcn": (train_baseline, "--epochs", 8),
    "mowst-gcn": (train_mowst, "--variant", "in-turn", "--pretrain", "both", "--epochs", 4, "--rounds", 2),
    "mowst-sage": (train_mowst, "--variant", "in-turn", "--strong", "sage", "--preset", "released",
                   "--pretrain", "strong", "--epochs", 4, "--rounds", 2),
    "mowst-joint-gcn": (train_mowst, "--variant", "joint", "--epochs", 4),
    "mowst-star-gcn": (train_mowst, "--variant", "star", "--pretrain", "both", "--epochs", 4),
    "mowst-held-out-gcn": (train_mowst, "--variant", "held-out", "--folds", 2, "--epochs", 4),
    "dagcn": (train_dagcn, "--epochs", 8, *TINY_CVAE, "--assembling", "joint"),
    "dagcn held-out": (train_dagcn, "--epochs", 8, *TINY_CVAE, "--assembling", "held-out"),
    "dagcn exact": (train_dagcn, "--epochs", 6, *TINY_CVAE, "--virtual", "dense", "--draws", 0,
                    "--no-fit-weight", "--assembling", "joint"),
    "tutor": (train_tutor, "--epochs", 8, "--validate-every", 2, "--momentum", 0.5, "--balance", 1),
}  # fmt: skip
CIRCUMSTANCES = ("seconds", "cpu_seconds", "peak_mib", "made", "reused", "commit")


def numbers(record):
    return {key: value for key, value in record.items() if key not in CIRCUMSTANCES}
