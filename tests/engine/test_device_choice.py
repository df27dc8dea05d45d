"""`--device` on machines with a GPU that works, and with one that PyTorch counts but cannot use."""

import os
from types import SimpleNamespace

import pytest
import torch

import train_baseline
from common.errors import UserError
from engine import devices

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
)
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider"


@pytest.fixture
def gpu(monkeypatch):
    """`gpu(message)` is a machine whose one card fails with that message. It lists the devices tried."""

    def machine(message=None, build="13.0"):
        tried = []

        def kernel(device):
            tried.append(str(device))
            if message:
                raise RuntimeError(message)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(devices, "run_a_kernel", kernel)
        return tried

    return machine


def test_a_working_gpu_is_used_and_the_cpu_never_touches_it(gpu, capsys):
    tried = gpu()
    assert [str(devices.choose(name)) for name in ("auto", "cuda:0", "cpu")] == ["cuda", "cuda:0", "cpu"]
    assert tried == ["cuda", "cuda:0"] and not capsys.readouterr().err
    with pytest.raises(UserError, match="no device 'cuda:1' here"):
        devices.choose("cuda:1")


@pytest.mark.parametrize(
    ("message", "build", "words"),
    [
        (OLD_DRIVER, "13.0", ["too old (found version 12020).", "cu126"]),
        (NO_KERNEL, "13.0", ["no kernel image", "cu126"]),
        (NO_KERNEL, "12.6", ["no kernel image", "cu130"]),
        ("CUDA error: out of memory", "13.0", ["out of memory", "Free the card"]),
    ],
)
def test_auto_says_why_and_takes_the_cpu_and_a_named_gpu_is_refused(gpu, capsys, message, build, words):
    gpu(message, build)
    assert devices.choose("auto") == torch.device("cpu")
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in words)
    with pytest.raises(UserError, match=f"{words[1]}.*--device cpu"):
        devices.choose("cuda")


def test_jobs_get_each_card_that_works_with_its_mode(monkeypatch, tmp_path, capsys):
    def kernel(device):
        if device.index == 0:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(devices, "run_a_kernel", kernel)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (5, 9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu[-1]))
    (tool := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\n[ "$1" = --id=GPU-2 ] && echo Exclusive_Process || echo Default'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert devices.usable_gpus("auto") == [devices.Gpu("cuda:1", 5, False), devices.Gpu("cuda:2", 5, True)]
    assert "cannot use cuda:0" in capsys.readouterr().err
    assert [gpu.name for gpu in devices.usable_gpus("cuda:2")] == ["cuda:2"]
    with pytest.raises(UserError, match="Free the card"):
        devices.usable_gpus("cuda:0")


def test_a_trainer_goes_on_with_the_cpu(gpu, trainer):
    gpu(OLD_DRIVER)
    done = trainer(train_baseline, "--epochs", 1, "--json")
    assert done.records[0]["device"] == "cpu" and "cu126" in done.err


def test_failed_allocations_are_told_from_other_errors():
    full = ("CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
    assert all(devices.ran_out_of_memory(RuntimeError(message)) for message in full)
    assert not devices.ran_out_of_memory(RuntimeError(NO_KERNEL))


def test_the_cpu_build_beside_a_gpu_says_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    for driver, name, warned in ((tmp_path, "auto", 1), (tmp_path, "cpu", 0), (tmp_path / "none", "auto", 0)):
        monkeypatch.setattr(devices, "DRIVER", driver)
        assert devices.choose(name).type == "cpu" and capsys.readouterr().err.count("without CUDA") == warned
