"""What the tests in tests/gpu need. Importing it skips their module where there is no PyTorch.

They do not use `support.missing`, which fails in CI, since CI has no GPU.
"""

import contextlib
import os

import numpy as np
import pytest

import apex_replay as ar
from apex_replay_core.dtypes import DTYPES
from support import assert_same, map_nest

# JAX would take most of the GPU's memory, which PyTorch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def needed(module):
    return pytest.importorskip(module, reason=f"NOT TESTED: this needs {module} and a CUDA GPU")


torch = needed("torch")
TORCH_DTYPES = [name for name in DTYPES if hasattr(torch, name)]
needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="NOT TESTED: this needs a CUDA GPU"
)


def jax_on_gpu():
    jax = needed("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("NOT TESTED: this needs a JAX that was built for CUDA")
    return jax


def keep_busy(duration_s=0.2):
    """Delays whatever comes next on the current stream. Returns an event for the delay's end."""
    torch.cuda._sleep(int(duration_s * 2e9))  # in cycles of a clock of about 2 GHz
    return torch.cuda.current_stream().record_event()


def on_stream(name):
    """A context for the "default" stream or a new "side" one."""
    return torch.cuda.stream(torch.cuda.Stream()) if name == "side" else contextlib.nullcontext()


def random_bits(dtype, shape, seed=0):
    """Every pattern of bits, NaNs too, so that a conversion on the way would show."""
    rng, dtype = np.random.default_rng(seed), DTYPES[dtype]
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    return rng.integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8).view(dtype)[..., 0]


def on_host(tensor):
    """As `.cpu().numpy()`, which refuses bfloat16 and float8."""
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    flat = tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def as_tensor(array):
    """A tensor on the CPU with the array's dtype and bits."""
    array = np.array(array, order="C")
    flat = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def assert_moved(moved, batch, is_in_place=lambda tensor: tensor.is_cuda):
    """Every array of numbers has become a tensor with the same bytes, and the rest has stayed."""

    def check(got, expected):
        if isinstance(expected, ar.Ragged):
            check(got.values, expected.values)
            check(got.lengths, expected.lengths)
        elif expected is None or expected.dtype == object:
            assert got is expected
        else:
            assert is_in_place(got)
            assert got.is_contiguous()
            assert_same(on_host(got), expected)

    assert list(moved.data) == list(batch.data)
    map_nest(check, (moved.weight, moved.data), (batch.weight, batch.data))
    for name in ("key", "probability", "priority"):
        assert moved[name] is batch[name]
