"""Fitting and exporting scikit-learn models, on made-up data: python classical.py FUNCTION DESTINATION

All but the forest keep skl2onnx's default, which gives each row's probabilities as a dictionary.
"""

import sys
from pathlib import Path

import numpy as np
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

ROWS, CLASSES = 1500, 3


def _save(model: BaseEstimator, destination: Path, options: dict | None = None, **inputs: object) -> None:
    converted = skl2onnx.to_onnx(model, initial_types=list(inputs.items()), options=options)
    destination.write_bytes(converted.SerializeToString())


def _on_numbers(
    model: BaseEstimator, destination: Path, rows: int = ROWS, classes: int = CLASSES, options: dict | None = None
) -> None:
    features, labels = make_classification(rows, n_features=30, n_informative=10, n_classes=classes, random_state=0)
    _save(model.fit(features.astype(np.float32), labels), destination, options, X=FloatTensorType([None, 30]))


def forest(destination: Path) -> None:
    classifier = RandomForestClassifier(n_estimators=200, max_depth=10, random_state=0)
    _on_numbers(classifier, destination, rows=5000, classes=2, options={"zipmap": False})


def svc(destination: Path) -> None:
    _on_numbers(SVC(probability=True, random_state=0), destination)


def knn(destination: Path) -> None:
    _on_numbers(KNeighborsClassifier(), destination)


def tfidf(destination: Path) -> None:
    """Words and pairs of words, in texts whose vocabulary follows Zipf's law."""
    rng = np.random.default_rng(0)
    ranks = rng.zipf(1.3, (ROWS, 40)) % 5000
    texts = [" ".join(words) for words in np.strings.add("word", ranks.astype(str))]
    pipeline = make_pipeline(TfidfVectorizer(max_features=20000, ngram_range=(1, 2)), LogisticRegression())
    pipeline.fit(texts, rng.integers(CLASSES, size=ROWS))
    # onnxruntime's default locale is not installed everywhere.
    _save(pipeline, destination, {TfidfVectorizer: {"locale": "C.UTF-8"}}, X=StringTensorType([None, 1]))


def columns(destination: Path) -> None:
    """A table of four columns of numbers and two of categories."""
    rng = np.random.default_rng(0)
    table = np.empty((ROWS, 6), object)
    table[:, :4] = rng.standard_normal((ROWS, 4))
    table[:, 4:] = rng.choice([f"kind{number}" for number in range(50)], (ROWS, 2))
    encoders = [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), [0, 1, 2, 3]),
        ("names", OneHotEncoder(handle_unknown="ignore"), [4, 5]),
    ]
    pipeline = make_pipeline(ColumnTransformer(encoders), LogisticRegression())
    pipeline.fit(table, rng.integers(CLASSES, size=ROWS))
    _save(pipeline, destination, numbers=FloatTensorType([None, 4]), names=StringTensorType([None, 2]))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
