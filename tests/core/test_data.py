"""Frames, loaders and devices as users have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pyro_empatch import EnsemblePatchGuide, evaluate, predict

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    line,
    linear_model,
)


def point(model, *data, epochs=200, **options):
    fit(model, guide := EnsemblePatchGuide.map(model), data, epochs=epochs, lr=0.1, **options)
    return guide


def frame(x):
    return pd.DataFrame(x.numpy(), columns=list("abcd")[: x.shape[1]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x.rename(columns={"b": "B"}), y), r"lacks the column 'b'"),
        (lambda x, y: (x, y.set_axis(y.index + 1)), "indexes differ"),
        (lambda x, y: (x.assign(a=pd.Timestamp("2020-01-01")), y), "column 'a' holds dates"),
        (lambda x, y: (np.ma.masked_greater(x.to_numpy(), 1), y), "NaN"),
    ],
)
def test_tables_that_do_not_match(change, message):
    (x, y), pair = classes(), classifier()
    fit(*pair, data := (frame(x), pd.Series(y.numpy())), epochs=1)
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(*pair, change(*data))


def test_a_hand_written_models_columns_are_matched_by_name():
    x, y = line()
    guide = point(linear_model, frame(x), y, epochs=5)
    assert_same(*(predict(linear_model, guide, own).mean for own in (x, frame(x)[list("cba")])))


def test_predictions_come_in_the_data_sets_order_or_are_refused():
    data, pair = TensorDataset(*classes()), classifier()
    loader = DataLoader(data, 8, sampler=WeightedRandomSampler([1] * 40, 40))
    torch.testing.assert_close(predict(*pair, loader).mean, predict(*pair, data.tensors[0]).mean)
    with pytest.raises(ValueError, match="shuffles or repeats"):
        predict(*pair, DataLoader(data, batch_sampler=[[3, 1], [1, 2]]))


def test_targets_in_another_order_than_the_predicted_frame_are_refused():
    x, y = classes()
    prediction = predict(*classifier(), pd.DataFrame(x.numpy(), index=range(100, 140)))
    shuffled = pd.Series(y.numpy(), index=range(100, 140)).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="another order"):
        prediction.log_prob(shuffled)
    torch.testing.assert_close(prediction.log_prob(shuffled.sort_index()), prediction.log_prob(y))


def test_a_default_device_does_not_move_what_belongs_on_the_cpu():
    (model, guide), (x, y) = classifier(), classes()
    expected = evaluate(model, guide, (x, y))
    with torch.device("meta"):
        assert evaluate(model, guide, (x, y)) == expected
        assert fit(model, guide, (x, y), epochs=2, holdout=0.2).nll[-1] < 2


def test_a_frame_that_was_refused_can_be_corrected():
    (x, y), pair = classes(), classifier()
    with pytest.raises(TypeError, match="dates"):
        fit(*pair, (frame(x).assign(day=pd.Timestamp("2020-01-01")), y), epochs=1)
    assert len(fit(*pair, (frame(x), y), epochs=1)) == 1
