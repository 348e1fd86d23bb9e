"""From a clean frame to the network's inputs, by scikit-learn's transformers."""

import numpy as np
import pandas as pd
import torch
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler, StandardScaler
from torch import Tensor

_CATEGORIES = 100
_SOFT_LIMIT = 3.0


class Features:
    """Scaled numbers, flags for missing ones, and indicators of categories.

    Whatever is constant in training is left out, so that it can never move a prediction.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        texts = [name for name in frame if frame[name].dtype == object]
        numeric = [name for name in frame if name not in texts]
        # The first scaler serves columns that are mostly one value; the second resists outliers.
        numbers = make_pipeline(
            SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True),
            StandardScaler(),
            RobustScaler(quantile_range=(5, 95), unit_variance=True),
        )
        categories = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=2,
            max_categories=_CATEGORIES,
            sparse_output=False,
            dtype=np.float32,
        )
        parts = [("numbers", numbers, numeric), ("categories", categories, texts)]
        self.transformer = ColumnTransformer(parts).set_output(transform="default")
        self.varies = np.ptp(self.transformer.fit_transform(frame), axis=0) > 0

    def __call__(self, frame: pd.DataFrame) -> Tensor:
        x = torch.from_numpy(self.transformer.transform(frame)[:, self.varies]).double()
        x = x if x.shape[1] else x.new_zeros(len(x), 1)
        return x.div_(_SOFT_LIMIT).asinh_().mul_(_SOFT_LIMIT)
