"""A table in any ordinary form encodes to the same inputs, or raises an error about its column."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bayesopt_optax._sklearn.encoding import TableEncoder, fit_target_scaler

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "length": RNG.normal(size=60).round(3),
        "count": np.where(RNG.random(60) < 0.2, np.nan, RNG.integers(0, 9, 60)),
        "color": RNG.choice(["red", "green", "blue", None], 60),
        "is_new": RNG.random(60) < 0.3,
    }
)


def fit_encoder(table):
    return TableEncoder().fit(table, np.ones(np.shape(table)[0]))


def encode_table(table):
    return fit_encoder(table).transform(table)


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame.convert_dtypes,
        lambda x: x.astype({"color": "category", "count": "Int8", "is_new": "boolean"}),
        lambda x: x.astype(object),
        lambda x: x.to_numpy(),
        lambda x: x.to_numpy().tolist(),
        lambda x: x.assign(empty=np.nan, constant="a"),
        lambda x: x.assign(is_new=x.is_new.map({True: " TRUE", False: " FALSE"})),
        lambda x: x.set_axis(x.index[::-1]),
        lambda x: x.assign(color=" " + x.color.fillna("") + " "),
        lambda x: pd.read_csv(io.StringIO(x.to_csv(index=False)), dtype={"length": str}),
        lambda x: pd.read_csv(io.StringIO(x.to_csv(index=False)), keep_default_na=False),
    ],
)
def test_equivalent_tables_have_equal_encodings(convert):
    np.testing.assert_allclose(encode_table(convert(FRAME)), encode_table(FRAME), atol=1e-6)


def test_sparse_matrix_equals_its_dense_array():
    matrix = sparse.random_array((50, 7), density=0.2, rng=0, format="csr")
    np.testing.assert_array_equal(encode_table(matrix), encode_table(matrix.toarray()))


@pytest.mark.parametrize("convert", [pd.get_dummies, lambda x: x], ids=["encoded", "categories"])
def test_all_indicators_of_a_column_weigh_as_much_as_one_numeric_column(convert):
    frame = pd.DataFrame({"store": pd.Categorical(RNG.integers(0, 40, 2000))})
    assert encode_table(convert(frame)).var(0).sum() == pytest.approx(1, abs=0.05)
    assert encode_table(RNG.normal(5, 300, (2000, 1))).var() == pytest.approx(1, abs=0.05)


def test_unseen_category_and_unseen_missing_value_give_finite_inputs():
    encoder = fit_encoder(FRAME)
    row = FRAME[:1].assign(length=np.nan, color="purple")
    inputs = encoder.transform(row)[0]
    assert inputs[0] == encoder.transform(row.assign(length=FRAME.length.median()))[0, 0]
    np.testing.assert_allclose(inputs[-4:], -encoder.mean_[-4:], atol=1e-6)


def test_integer_categories_match_after_a_missing_value_makes_them_floats():
    encoder = fit_encoder(pd.DataFrame({"code": pd.Categorical([1, 2, 3])}))
    floats, integers = (pd.DataFrame({"code": values}) for values in ([2, np.nan], [2]))
    np.testing.assert_array_equal(encoder.transform(floats)[:1], encoder.transform(integers))


def test_dates_and_durations_are_numbers():
    days = np.array([0, 3, 4, 10])
    durations = pd.to_timedelta(days, "D")
    frame = pd.DataFrame({"date": pd.Timestamp("2020-01-01") + durations, "duration": durations})
    np.testing.assert_allclose(encode_table(frame), encode_table(np.c_[days, days]), atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.r_[np.zeros(59), -np.inf], "infinity at row position 59"),
        (pd.array([np.inf] * 60, "Float64"), "infinity"),
        ([f"{i},5" for i in range(30)] * 2, "'0,5' is not one"),
        ([*map(str, range(59)), "?"], r"'\?' is not one"),
        ([f"user-{i}" for i in range(60)], "another text in nearly every row"),
        ([[1, 2]] * 60, "holds a list"),
        (np.full(60, 1j), "complex"),
    ],
)
def test_unusable_column_is_named(values, message):
    with pytest.raises((ValueError, TypeError), match=f"Column 'extra' .*{message}"):
        fit_encoder(FRAME.assign(extra=values))


def test_text_in_a_numeric_column_is_named_at_prediction():
    with pytest.raises(ValueError, match=r"Column 'length' was numeric in `fit`.*long"):
        fit_encoder(FRAME).transform(FRAME.assign(length="long"))


def test_gross_error_does_not_set_the_target_scale():
    targets = np.r_[RNG.normal(size=199), -1e6][:, None]
    assert fit_target_scaler(targets, np.ones(200)).scale_ == pytest.approx(targets[:-1].std())
