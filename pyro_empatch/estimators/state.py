"""An estimator's state as JSON and tensors. These classes' attributes are part of the format."""

import datetime
import zoneinfo
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

from .._core.file import Tensors
from .._core.tensors import Data, Json
from ..storage.nests import decode, encode
from .columns import Categories, Dates, Numbers
from .extremes import Excess
from .features import Features, Scaler
from .forecasting import Horizon
from .pooling import Pooled
from .screening import Screen
from .table import Reader

_RECORDS = {
    kind.__name__: kind for kind in (Reader, Numbers, Dates, Categories, Features, Scaler, Screen)
}
_TUPLES = {kind.__name__: kind for kind in (Pooled, Horizon, Excess)}
_TAG = "estimator part"


def encode_state(state: Mapping[str, object], tensors: Tensors) -> Json:
    """The JSON of an estimator's attributes. Their arrays of numbers move to ``tensors``."""
    return encode(_plain(state), tensors, "estimator")


def decode_state(encoded: Json, tensors: Tensors) -> dict[str, object]:
    return _rebuilt(decode(encoded, tensors))


def _plain(item: Data) -> Data:
    """The item as containers, tensors and plain values, in which a tag marks any other kind."""
    kind = type(item).__name__
    if kind in _RECORDS:
        return _TAG, kind, _plain(vars(item))
    if kind in _TUPLES:
        return _TAG, kind, _plain(list(item))
    if isinstance(item, Mapping):
        return {_plain(key): _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return type(item)(map(_plain, item))
    if isinstance(item, pd.Index):
        return _TAG, "index", _plain(item.to_numpy())
    if isinstance(item, np.ndarray) and item.dtype.kind in "bif":
        return _TAG, "numbers", torch.tensor(item.copy())
    if isinstance(item, np.ndarray):
        labels = item.astype(str) if item.dtype.kind in "mM" else item
        return _TAG, "labels", (item.dtype.str, _plain(labels.tolist()))
    if isinstance(item, pd.Timestamp):
        return _TAG, "time", item.isoformat()
    if isinstance(item, datetime.tzinfo):
        fixed = item.utcoffset(None)
        return (
            _TAG,
            "zone",
            str(zoneinfo.ZoneInfo(str(item))) if fixed is None else fixed.total_seconds(),
        )
    if item is None or isinstance(item, bool | int | float | str | np.generic):
        return item
    raise TypeError(
        f"A file cannot hold the name or label {item!r}. Use text or numbers for those."
    )


def _rebuilt(item: Data) -> Data:
    match item:
        case (str(tag), "numbers", tensor) if tag == _TAG:
            return tensor.numpy()
        case (str(tag), kind, content) if tag == _TAG:
            return _of_kind(kind, _rebuilt(content))
        case dict():
            return {_rebuilt(key): _rebuilt(value) for key, value in item.items()}
        case list() | tuple():
            return type(item)(map(_rebuilt, item))
    return item


def _of_kind(kind: str, content: Data) -> object:
    if kind in _RECORDS:
        vars(record := object.__new__(_RECORDS[kind])).update(content)
        return record
    if kind in _TUPLES:
        return _TUPLES[kind](*content)
    if kind == "labels":
        return np.array(content[1], content[0])
    if kind == "zone" and not isinstance(content, str):
        return datetime.timezone(datetime.timedelta(seconds=content))
    return {"index": pd.Index, "time": pd.Timestamp, "zone": zoneinfo.ZoneInfo}[kind](content)
