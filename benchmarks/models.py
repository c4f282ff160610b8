"""The networks that the benchmarks train."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """A multilayer perceptron with ReLU activations.

    Attributes:
        hidden_widths: The number of units in each hidden layer.
        output_count: The number of outputs.
        residual: Whether layers with equal input and output widths have a residual connection.
    """

    hidden_widths: Sequence[int]
    output_count: int = 10
    residual: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden_widths:
            activations = nn.relu(nn.Dense(width)(x))
            is_residual = self.residual and activations.shape == x.shape
            x = x + 0.1 * activations if is_residual else activations
        return nn.Dense(self.output_count)(x)


class CNN(nn.Module):
    """A classifier with two strided convolutions and two dense layers."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channel_count in (32, 64):
            x = nn.relu(nn.Conv(channel_count, (3, 3), strides=2)(x))
        return MLP((128,))(x.reshape(len(x), -1))


class SmallCNN(nn.Module):
    """`CNN` with half the width.

    Each convolution is a dense layer on image patches (im2col), because XLA's CPU convolution is
    slow inside loops.
    """

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channel_count in (16, 32):
            image_size = x.shape[1]
            padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
            patches = [
                padded[:, row : row + image_size : 2, column : column + image_size : 2]
                for row in range(3)
                for column in range(3)
            ]
            x = nn.relu(nn.Dense(channel_count)(jnp.concatenate(patches, -1)))
        return MLP((64,))(x.reshape(len(x), -1))


class Transformer(nn.Module):
    """A causal, pre-norm, character-level language model.

    Attributes:
        width: The embedding dimension.
        layer_count: The number of transformer blocks.
        vocabulary_size: The number of distinct tokens.
    """

    width: int
    layer_count: int
    vocabulary_size: int = 65

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        sequence_length = tokens.shape[-1]
        x = nn.Embed(self.vocabulary_size, self.width)(tokens)
        x = x + nn.Embed(sequence_length, self.width)(jnp.arange(sequence_length))
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layer_count):
            x = x + nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            x = x + MLP((4 * self.width,), self.width)(nn.LayerNorm()(x))
        return nn.Dense(self.vocabulary_size)(nn.LayerNorm()(x))
