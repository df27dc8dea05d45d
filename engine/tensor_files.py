"""Tensors on disk: versioned, written atomically, checked when read, and never able to run code."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from common.errors import note
from common.files import atomic, cache_dir, digest
from engine import ops, precision

FORMAT = 1


class Unreadable(Exception):
    pass


def save(path: Path, kind: str, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # written by Python, a full disk is an OSError with a reason
    torch.save({"format": FORMAT, "kind": kind, **content}, buffer)
    with atomic(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load(path: Path, kind: str, device: torch.device | str = "cpu") -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load skips the archive's checksums
                raise ValueError
            file.seek(0)
            content = torch.load(file, map_location=device, weights_only=True)
        except Exception:  # damage can surface as almost anything
            raise Unreadable(f"{path} is damaged, or is not a {kind} file") from None
    if not isinstance(content, dict) or content.pop("kind", None) != kind:
        raise Unreadable(f"{path} is not a {kind} file")
    if (version := content.pop("format", None)) != FORMAT:
        raise Unreadable(f"{path} has format {version!r}, and this release reads format {FORMAT}")
    return content


def recall(path: Path, kind: str, device: torch.device | str = "cpu") -> dict[str, Any] | None:
    """Load something that can be made again: None if it is absent or damaged."""
    try:
        return load(path, kind, device)
    except Unreadable as error:
        note(f"{error}: making it again.")
    except FileNotFoundError:
        pass
    return None


def cached(
    kind: str, key: Any, device: torch.device, seed: int, make: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """`make()`, kept in the cache. `key` names all that it depends on: settings, graph, code.

    It draws from its own random stream, so the run's is the same whether or not the cache had it.
    It is made in float32, for runs of any precision.
    """
    path = cache_dir() / "derived" / f"{kind}-{digest([key, seed, device.type])}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # a second worker waits rather than repeat the work
        content = recall(path, kind, device)
        if content is None:
            with ops.seeded(seed, device), precision.using("float32", device):
                content = make()
            save(path, kind, content)
    return content
