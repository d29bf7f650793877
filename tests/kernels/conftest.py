import pytest

from tests.kernels import back_ends


@pytest.fixture(params=back_ends.ALL)
def back_end(request):
    """Each of the plain forms, the CPU kernels, the Triton kernels in the interpreter, and those on a real GPU."""
    return back_ends.named(request.param)


@pytest.fixture(params=back_ends.TRITON)
def triton_back_end(request):
    return back_ends.named(request.param)
