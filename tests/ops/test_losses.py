import numpy as np
import pytest
from support import assert_same, peer, plain, single_node

from onnxjit.errors import Fail

SCORES = np.random.default_rng(0).standard_normal((2, 3, 2), np.float32)


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weight", [None, np.float32([0.5, 1, 2])])
def test_ignored_targets(op, reduction, weight):
    feeds = {"x": SCORES, "target": np.int64([[0, -100], [2, 1]]), "weight": weight}
    model = single_node(op, feeds, opset=13, reduction=reduction, ignore_index=-100)
    assert_same(plain(model, feeds), peer(model, feeds))


@pytest.mark.parametrize("target", [-1, 3])
def test_a_target_that_is_no_class_is_refused(target):
    feeds = {"x": SCORES, "target": np.full((2, 2), target)}
    with pytest.raises(Fail, match="NegativeLogLikelihoodLoss"):
        plain(single_node("NegativeLogLikelihoodLoss", feeds), feeds)
