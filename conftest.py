"""Settings for the tests and the doctests."""

import os

import hypothesis
import jax
import jax.numpy as jnp
import matplotlib.pyplot
import optax
import pytest
import scipy.linalg  # noqa: F401  Its BLAS must be loaded before it can be limited.
import threadpoolctl
from flax import nnx

import bayesopt_optax as bo

# Compilation dominates the test time, so XLA's optimizations are disabled. The docs, the examples
# and tests/test_default_optimization.py run with XLA's default flags.
xla_flags = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # XLA's older code generator compiles in a third of the time.
    xla_flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", xla_flags)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The BLAS threads of parallel pytest workers would contend for the cores.
threadpoolctl.threadpool_limits(1, "blas")
matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "quick", max_examples=15, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _set_doctest_namespace_and_close_figures(doctest_namespace):
    doctest_namespace.update(bo=bo, jax=jax, jnp=jnp, nnx=nnx, optax=optax)
    yield
    matplotlib.pyplot.close("all")


@pytest.fixture(autouse=True, scope="module")
def _clear_compilation_caches():
    """Compiled programs otherwise exceed Linux's memory map limit, at which XLA aborts."""
    yield
    jax.clear_caches()
