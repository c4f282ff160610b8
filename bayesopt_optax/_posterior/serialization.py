"""The file format of a posterior or a mixture. Its leaves are stored by their paths' names."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bayesopt_optax._gaussians import registry
from bayesopt_optax._gaussians.blocks import CovarianceBlock
from bayesopt_optax._optimizers import states
from bayesopt_optax._posterior import archive
from bayesopt_optax._posterior.archive import ArchiveReader, FilePath
from bayesopt_optax._util import trees
from bayesopt_optax._util.trees import Path, Tree

_VERSION = 1
_CLASS_NAMES = {f"bayesopt_optax.{name}": name for name in ("Posterior", "Mixture")}
_TUPLE_TYPES: dict[str, Any] = {x.__name__: x for x in registry.COVARIANCE_NAMES}
# Loading without 64-bit types may move a weight by this fraction of its σ.
_MAX_ROUNDING_ERROR = 0.01


class _StoredFields(NamedTuple):
    """A posterior's fields, with dicts by leaf name in place of its trees."""

    mean: dict[str, Any]
    std: dict[str, Any]
    temperature: dict[str, Any]
    blocks: list[tuple[dict[str, Any], Any]]


def _name_leaves(params: Tree) -> dict[Path, str]:
    """Returns a unique name for each leaf that a file holds, which excludes functions and keys."""
    paths_by_name: dict[str, Path] = {}
    for path, x in trees.get_leaves_by_path(params).items():
        if trees.is_numeric(x) and not jnp.issubdtype(
            getattr(x, "dtype", int), jax.dtypes.extended
        ):
            name = trees.format_path(path)
            while name in paths_by_name:  # A key may contain the separator.
                name += "'"
            paths_by_name[name] = path
    return {path: name for name, path in paths_by_name.items()}


def save_posterior(posterior: Any, path: FilePath, class_name: str) -> None:
    """Writes `posterior`, which for the `class_name` "Mixture" holds the stacked members."""
    names = _name_leaves(posterior.mean)
    arrays: dict[str, np.ndarray] = {}

    def encode_node(node: Any) -> Any:
        if node is None or trees.is_python_number(node):
            return node
        if isinstance(node, tuple):
            return {"tuple": type(node).__name__, "items": list(map(encode_node, node))}
        array, name = np.asarray(node), str(len(arrays))
        arrays[name] = array
        return {"array": name, "dtype": array.dtype.name, "shape": array.shape}

    def encode_tree(tree: Tree) -> dict[str, Any]:
        """`tree` may have one value for a whole subtree of the mean."""
        values = trees.get_leaves_by_path(tree)
        return {
            name: encode_node(values[leaf_path[:depth]])
            for leaf_path, name in names.items()
            for depth in range(len(leaf_path) + 1)
            if leaf_path[:depth] in values
        }

    header = {
        "format": f"bayesopt_optax.{class_name}",
        "version": _VERSION,
        "linearized": posterior.linearized,
        **{name: encode_tree(getattr(posterior, name)) for name in ("mean", "std", "temperature")},
        "blocks": [
            (encode_tree(block.widths), encode_node(block.factors))
            for block in posterior.covariance_factors
        ],
    }
    archive.write_archive(path, header, arrays)


def _check_format(path: FilePath, header: Any, class_name: str) -> None:
    with archive.report_damage(path):
        saved_class, version = _CLASS_NAMES[header["format"]], header["version"]
    if version != _VERSION:
        raise ValueError(
            f"'{path}' has format version {version}, and this release reads {_VERSION}. Upgrade "
            "bayesopt_optax."
        )
    if saved_class != class_name:
        raise ValueError(f"'{path}' holds a {saved_class}. Read it with `{saved_class}.load`.")


def _check_model(path: FilePath, header: Any, like: Tree, is_stacked: bool) -> None:
    """Raises unless the saved leaves have the names, the shapes and the order of `like`."""
    with archive.report_damage(path):
        saved = {
            name: tuple(node["shape"]) if isinstance(node, dict) else ()
            for name, node in header["mean"].items()
        }
        block_orders = [list(widths.keys()) for widths, _ in header["blocks"]]
    leaves = trees.get_leaves_by_path(like)
    expected = {name: np.shape(leaves[leaf_path]) for leaf_path, name in _name_leaves(like).items()}
    for name in saved | expected:
        accepted = [saved[name], saved[name][is_stacked:]] if name in saved else []
        if expected.get(name) not in accepted:
            saved_shape, expected_shape = (
                f"shape {x[name]}" if name in x else "no such leaf" for x in (saved, expected)
            )
            raise ValueError(
                f"'{path}' is for another model: at '{name}' it has {saved_shape}, and `like` has "
                f"{expected_shape}. Pass the parameters of the model that it was saved for."
            )
    for order in block_orders:
        if (actual := list(filter(set(order).__contains__, expected))) != order:
            raise ValueError(
                f"'{path}' correlates the leaves in the order {order}, and `like` has them in the "
                f"order {actual}. Pass parameters in the container types that it was saved with."
            )


def _read_fields(reader: ArchiveReader, header: Any) -> _StoredFields:
    def decode_node(node: Any) -> Any:
        if node is None or trees.is_python_number(node):
            return node
        if "array" in node:
            content = reader.read_bytes(node["array"])
            return content.view(jnp.dtype(node["dtype"])).reshape(node["shape"])
        items, tuple_type = list(map(decode_node, node["items"])), _TUPLE_TYPES[node["tuple"]]
        return tuple(items) if tuple_type is tuple else tuple_type(*items)

    def decode_tree(nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: decode_node(node) for name, node in nodes.items()}

    return _StoredFields(
        mean=decode_tree(header["mean"]),
        std=decode_tree(header["std"]),
        temperature=decode_tree(header["temperature"]),
        blocks=[(decode_tree(stds), decode_node(factors)) for stds, factors in header["blocks"]],
    )


def _check_rounding(path: FilePath, fields: _StoredFields) -> None:
    """Raises if JAX's 32-bit types would change the meaning of 64-bit means."""
    for name, mean in fields.mean.items():
        dtype = jax.dtypes.canonicalize_dtype(np.asarray(mean).dtype)
        if not isinstance(mean, np.ndarray) or dtype == mean.dtype:
            continue
        with np.errstate(all="ignore"):
            rounded, std = mean.astype(dtype), fields.std.get(name, 0)
            is_changed = rounded != mean
            if trees.is_floating(mean):
                is_moved = (std > 0) & (np.abs(rounded - mean) > _MAX_ROUNDING_ERROR * std)
                is_changed &= is_moved | np.isinf(rounded)
        if is_changed.any():
            raise ValueError(
                f"'{path}' holds {mean.dtype} at '{name}', and {dtype} would turn its "
                f"{mean[is_changed][0]} into {rounded[is_changed][0]}. Call "
                '`jax.config.update("jax_enable_x64", True)` before loading it.'
            )


def _build_trees(fields: _StoredFields, like: Tree) -> tuple[Any, ...]:
    """Returns the mean, σ, the temperature and the blocks, in trees like `like`."""
    names = _name_leaves(like)
    fields = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, fields)

    def fill_tree(values: dict[str, Any], make_default: Any) -> Tree:
        return jax.tree.map_with_path(
            lambda path, x: values[names[path]] if names.get(path) in values else make_default(x),
            like,
        )

    temperature = fields.temperature.get(trees.format_path(()), 1.0)
    return (
        fill_tree(fields.mean, lambda x: x),
        fill_tree(fields.std, lambda x: 0.0 if trees.is_numeric(x) else x),
        fill_tree(fields.temperature, lambda _: jnp.asarray(temperature, jnp.float32)),
        tuple(
            CovarianceBlock(fill_tree(widths, lambda _: optax.MaskedNode()), factors)
            for widths, factors in fields.blocks
        ),
    )


def _check_consistency(fields: _StoredFields, blocks: Any, is_stacked: bool) -> None:
    """Raises unless σ has the mean's shapes, and each block's factors match its leaves."""
    for stds in (fields.std, *(widths for widths, _ in fields.blocks)):
        for name, std in stds.items():
            if np.shape(std) not in ((), np.shape(fields.mean[name])):
                raise ValueError(f"σ has shape {np.shape(std)} at '{name}'.")

    def apply_basis(block: CovarianceBlock) -> Any:
        return block.get_covariance().apply_basis(block.get_basis_std())

    for block in blocks:
        jax.eval_shape(jax.vmap(apply_basis) if is_stacked else apply_basis, block)


def load_posterior_fields(path: FilePath, like: Tree, class_name: str) -> tuple[Any, ...]:
    """Returns the fields of the saved posterior, or of a mixture's stacked members."""
    is_stacked = class_name == "Mixture"
    with open(path, "rb") as file:
        with archive.report_damage(path):
            reader = ArchiveReader(file)
            header = reader.read_header()
        _check_format(path, header, class_name)
        _check_model(path, header, like, is_stacked)
        with archive.report_damage(path):
            fields = _read_fields(reader, header)
            mean, std, temperature, blocks = _build_trees(fields, like)
            _check_consistency(fields, blocks, is_stacked)
            marker = states.make_model_marker(header["linearized"])
    _check_rounding(path, fields)
    return mean, std, temperature, blocks, marker
