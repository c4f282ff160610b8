"""The table of curvature estimators, and the default among them."""

from collections.abc import Callable

import jax

from bayesopt_optax._gaussians import registry
from bayesopt_optax._laplace import dense, low_rank, stochastic
from bayesopt_optax._laplace.problem import CurvatureEstimate, LaplaceProblem
from bayesopt_optax.likelihoods import Categorical

CurvatureEstimator = Callable[[jax.Array, LaplaceProblem], CurvatureEstimate]

_ESTIMATORS: dict[str, CurvatureEstimator] = {
    "diagonal": stochastic.estimate_diagonal,
    "kronecker": stochastic.estimate_kronecker,
    "low_rank": low_rank.estimate_low_rank,
    "full": dense.compute_full_ggn,
}
# Up to this many weights, the decomposition of the full matrix takes seconds.
_MAX_FULL_WEIGHT_COUNT = 2048
# Up to this many rows times weights squared, so does the exact sum of that matrix.
_MAX_EXACT_OPERATION_COUNT = 2**33
# Up to this many entries in the Jacobian of all the data, "low_rank" takes a few CPU minutes.
_MAX_JACOBIAN_SIZE = 2**29
# A rank limit below this, and below the number of rows, would often omit directions that matter.
_MIN_RANK_LIMIT = 1024


def _choose_default(problem: LaplaceProblem) -> CurvatureEstimator:
    """Returns the most exact estimator that is affordable."""
    weight_count, row_count = problem.weight_count, problem.row_count
    if weight_count <= _MAX_FULL_WEIGHT_COUNT:
        is_costly = row_count * weight_count**2 > _MAX_EXACT_OPERATION_COUNT
        has_many_rows = row_count > 2 * dense.SKETCH_ROWS_PER_WEIGHT * weight_count
        return dense.sketch_full_ggn if is_costly and has_many_rows else dense.compute_full_ggn
    # A softmax network that fits its data has almost no curvature. Its exact posterior is then
    # close to the prior and saturates the softmax, so Kronecker's predicts better until calibrated.
    if (
        not isinstance(problem.likelihood, Categorical)
        and row_count * weight_count <= _MAX_JACOBIAN_SIZE
        and low_rank.get_max_rank(problem) >= min(row_count, _MIN_RANK_LIMIT)
        and low_rank.supports_prior(problem)
    ):
        return low_rank.estimate_low_rank
    return stochastic.estimate_kronecker


def choose_estimator(problem: LaplaceProblem, covariance: str | None) -> CurvatureEstimator:
    """Returns the estimator for the user's `covariance` argument."""
    if covariance is None:
        return _choose_default(problem)
    registry.check_covariance_name(covariance, _ESTIMATORS)
    return _ESTIMATORS[covariance]
