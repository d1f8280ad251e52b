"""A softmax call, normalised."""

from typing import Any, NamedTuple

from .._runtime import features_of


class Softmax(NamedTuple):
    """What a backend is asked whether it can run."""

    scores: Any
    mask: Any = None
    causal: bool = False

    @property
    def features(self) -> frozenset[str]:
        return features_of(self)
