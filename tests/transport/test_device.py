import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ductile.check.recipes import settings_of
from ductile.run.resume import About, review_rounding
from ductile.transport import device, nccl
from ductile.transport.stream_waits import a_stream_is_waiting, following_stream, stream_waiting

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


def _like_a_gpus(values):
    return SimpleNamespace(is_cpu=False, device=GPU, shape=(values,), dtype=torch.float32, nbytes=4 * values)


def test_a_host_buffer_is_pinned_at_its_own_size_until_it_is_freed():
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    with mock.patch.object(torch.cuda, "cudart", lambda: runtime):
        buffer = device.host_buffer(_like_a_gpus(1025))
    address = buffer.fill_(1).data_ptr()
    assert runtime.mock_calls == [mock.call.cudaHostRegister(address, 4100, 1)]
    view = buffer.detach()[1:]
    del buffer
    assert not runtime.cudaHostUnregister.called
    del view
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_memory_that_cannot_be_pinned_is_used_as_it_is_with_one_warning(caplog):
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 2})
    with mock.patch.object(torch.cuda, "cudart", lambda: runtime), mock.patch.object(device, "_loaded") as loaded:
        for _ in range(2):
            assert device.host_buffer(_like_a_gpus(3)).fill_(1).tolist() == [1, 1, 1]
    assert caplog.text.count("could not pin") == 1
    assert loaded().cudaGetLastError.called and not runtime.cudaHostUnregister.called


@pytest.mark.gpu
@needs_cuda
def test_a_real_gpu_copies_into_a_pinned_host_buffer():
    values = torch.arange(2**20 + 1, device=GPU)
    buffer = device.host_buffer(values)
    buffer.copy_(values, non_blocking=True)
    device.synchronize(GPU)
    assert buffer.is_pinned() and torch.equal(buffer, torch.arange(2**20 + 1))
    view = buffer.detach()[1:]
    del buffer
    assert view.is_pinned()


def test_matmul_settings_that_change_the_bits_are_described(monkeypatch):
    for name in device._CUBLAS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert device._matmul_settings() == "default"
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert device._matmul_settings() == "TF32, CUBLAS_WORKSPACE_CONFIG=:16:8"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.gpu
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_cublas_gives_its_own_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", device._cuda_libraries()["cuBLAS"])


@pytest.mark.gpu
@needs_cuda
def test_describing_a_real_gpu_creates_no_context():
    code = (
        "import torch; from ductile.transport.device import describe; "
        "assert int(describe(torch.device('cuda', 0))['multiprocessors']) > 0; "
        "assert not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("in_collective", [False, True])
def test_a_real_stream_is_waiting_only_between_its_events(in_collective):
    def spin(now):
        torch.cuda._sleep(2 * 10**9 if now else 1)  # cycles

    with following_stream(GPU), ThreadPoolExecutor() as other_thread:
        spin(False)
        device.synchronize(GPU)
        spin(not in_collective)
        with stream_waiting(GPU):
            spin(in_collective)
        time.sleep(0.1)
        assert other_thread.submit(a_stream_is_waiting).result() == in_collective
        device.synchronize(GPU)
        assert not other_thread.submit(a_stream_is_waiting).result()


@pytest.mark.gpu
@needs_cuda
def test_a_real_nccl_group_reports_no_failure():
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    backend.allreduce([torch.ones(1, device=GPU)]).wait()
    assert backend.name() == "nccl"
    assert not nccl.has_failed(SimpleNamespace(_device_types=[GPU], _get_backend=lambda _: backend))
    backend.shutdown()


def test_a_resume_reports_a_changed_fact_but_not_one_that_the_checkpoint_lacks():
    saved = About(settings_of(()), 1, "", {"processor": "H100", "cuBLAS": "13.1.0"})
    assert review_rounding(saved, replace(saved, environment=saved.environment | {"cuDNN": "91900"})) == []
    (line,) = review_rounding(saved, replace(saved, environment=saved.environment | {"cuBLAS": "13.2.0"}))
    assert line.endswith("cuBLAS was 13.1.0 and is now 13.2.0.")
