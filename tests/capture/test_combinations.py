import random

import pytest

from tests.capture.builds import FEATURES, check


def combination(seed):
    dice = random.Random(seed)
    features = {name: dice.choice(values) for name, values in FEATURES.items()}
    if features["embedding"] == "functional" and features["padding"] == "token":  # no module names the token
        features["embedding"] = "module"
    return features


@pytest.mark.parametrize("seed", range(60))
def test_no_wrong_number_and_no_changed_weight(seed):
    check(combination(seed))


def test_the_seeds_cover_every_feature():
    for name, values in FEATURES.items():
        assert {combination(seed)[name] for seed in range(60)} == set(values)
