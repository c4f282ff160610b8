"""Per-leaf diagnostics of both optimizers, for logging."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._optimizers import states
from bayesopt_optax._optimizers.vsgd import ScaleByVSGDState
from bayesopt_optax._posterior import diagnostics
from bayesopt_optax._posterior.diagnostics import Findings, IVONLeafSummary, compute_rms
from bayesopt_optax._training.groups import find_valid_groups
from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Tree


class VSGDLeafSummary(NamedTuple):
    """One leaf of `Summary.vsgd`.

    Attributes:
        gain: The mean of k, the weight that a new gradient gets in the estimate.
        signal_to_noise: The root mean square of the inferred gradient over that of its noise.
    """

    gain: jax.Array
    signal_to_noise: jax.Array


class Summary(NamedTuple):
    """The result of `summary`. It prints as a table and a diagnostic message.

    For a sweep, the table has the mean over runs, and the message is that of the worst.

    Attributes:
        ivon: For each leaf that IVON trains, by path, an `IVONLeafSummary`.
        vsgd: For each leaf that VSGD trains, by path, a `VSGDLeafSummary`.
        findings: Flags for the checks that IVON's run has failed; the manual lists them.
        uses_squared_gradients: Whether h comes from a plain loop's squared gradients.
    """

    ivon: dict[str, IVONLeafSummary]
    vsgd: dict[str, VSGDLeafSummary]
    findings: Findings
    uses_squared_gradients: jax.Array

    @property
    def trusted(self) -> jax.Array:
        """Whether no check has failed. That does not prove the posterior right."""
        return ~jnp.stack(self.findings).any(0)

    def __str__(self) -> str:
        sections = []
        if self.ivon:
            rows, is_plain = list(self.ivon.values()), bool(np.any(self.uses_squared_gradients))
            message = diagnostics.format_diagnostics(rows, self.findings, is_plain)
            sections.append(f"{_format_table('IVON', self.ivon)}\n{message}")
        if self.vsgd:
            sections.append(_format_table("VSGD", self.vsgd))
        if not self.ivon and np.any(self.findings.diverged):
            sections.append(diagnostics.DIVERGENCE_MESSAGE)
        return "\n\n".join(sections)


def _format_table(title: str, rows: Mapping[str, Any]) -> str:
    lines = [[title, *next(iter(rows.values()))._fields]]
    lines += [[name, *(f"{np.mean(x):.3g}" for x in row)] for name, row in rows.items()]
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
        for name, *cells in lines
    )


def _summarize_vsgd(state: ScaleByVSGDState, params: Tree) -> dict[str, VSGDLeafSummary]:
    """Returns a row for each non-empty leaf that `state` trains, by its name."""
    paths = trees.match_leaves(state.mean, params, "params")
    fields = map(trees.get_float_leaves, (state.mean, state.drift_rate, state.noise_rate))
    return {
        trees.format_path(path): VSGDLeafSummary(
            gain=jnp.mean(drift / (drift + noise)),
            signal_to_noise=compute_rms(mean)
            / jnp.sqrt(noise.mean() / state.gamma_shape.astype(noise.dtype)),
        )
        for path, mean, drift, noise in zip(paths, *fields, strict=True)
        if mean.size
    }


def _has_invalid_values(vsgd_states: list[ScaleByVSGDState], params: Tree) -> jax.Array:
    """Returns whether any weight is NaN, or VSGD's weights or gradients are infinite.

    Another infinite leaf may be a frozen attention mask.
    """
    trained = [
        (x.mean, list(trees.match_leaves(x.mean, params, "params").values())) for x in vsgd_states
    ]
    flags = [~jnp.isfinite(x).all() for x in trees.get_float_leaves(trained)]
    flags += [jnp.isnan(x).any() for x in trees.get_float_leaves(params)]
    return jnp.array(flags, bool).any()


def summary(state: optax.OptState, params: Tree) -> Summary:
    """Returns diagnostics for each leaf that IVON or VSGD trains. It also runs under `jit`.

    Args:
        state: The whole optimizer state, however it is wrapped.
        params: The parameters.

    Examples:
        >>> params = {"kernel": jnp.full((3, 2), 0.5)}
        >>> report = bo.summary(bo.ivon(0.1, ess=100).init(params), params)
        >>> print(report.trusted, report.findings.unlearned, f"{report.ivon['kernel'].std:.1f}")
        False True 0.1
    """
    vsgd_states = trees.find_nodes(state, ScaleByVSGDState)
    has_ivon = bool(trees.find_nodes(state, states.ScaleByIVONState))
    if not (vsgd_states or has_ivon):
        raise ValueError(
            f"`state` is a {type(state).__name__} that holds no IVON or VSGD state. Pass what "
            "`init` returned for one of these optimizers."
        )
    groups = find_valid_groups(state, params) if has_ivon else []
    ivon_rows: dict[str, IVONLeafSummary] = {}
    findings = Findings(*[jnp.array(False)] * len(Findings._fields))
    findings = findings._replace(diverged=_has_invalid_values(vsgd_states, params))
    for group in groups:
        rows, group_findings = diagnostics.compute_diagnostics(group)
        ivon_rows |= rows
        findings = jax.tree.map(jnp.logical_or, findings, group_findings)
    vsgd_rows = {name: row for x in vsgd_states for name, row in _summarize_vsgd(x, params).items()}
    is_plain = jnp.array([group.state.uses_squared_gradients for group in groups], bool).any()
    return Summary(ivon_rows, vsgd_rows, findings, is_plain)
