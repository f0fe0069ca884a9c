"""Every feature either works on a model family, or is refused with a reason that this file lists.

Compilation dominates, so by default each config runs only `CHEAP_FEATURES`.
Set MTI_FULL_CONTRACT=1 to run every feature on every config, and select configs with `-k`.
"""

import functools
import os

import pytest

import mti_jax as mti
from support import tiny_models
from support.feature_checks import FEATURE_CHECKS

pytestmark = pytest.mark.filterwarnings("ignore::mti_jax.tasks.evaluation.AtChanceWarning")

CONFIG_NAMES = ["chatty", *tiny_models.CONTRACT_CONFIGS]
CHEAP_FEATURES = ["Gaussian"]
FEATURES = list(FEATURE_CHECKS) if os.environ.get("MTI_FULL_CONTRACT") else CHEAP_FEATURES
DISTANT_FEATURES = ["hide", "remove", "audit_keep", "audit_reread"]  # need a document to reach a later turn

# The pattern of the error message, by feature.
REFUSALS_WITHOUT_STATE = {feature: "state" for feature in FEATURE_CHECKS if feature.startswith("state_")}
REFUSALS_WITH_STATE = {"hide": "recurrent"}


def get_expected_refusal(lm, feature):
    has_state = any(layer.is_recurrent for layer in lm.config.layers)
    return (REFUSALS_WITH_STATE if has_state else REFUSALS_WITHOUT_STATE).get(feature)


@pytest.fixture(scope="module")
def load_model(checkpoint):
    return functools.cache(lambda name: mti.load(checkpoint(name)))


@pytest.mark.parametrize(
    ("name", "feature"), [(name, feature) for name in CONFIG_NAMES for feature in FEATURES]
)
def test_feature_works_or_is_refused(load_model, name, feature):
    lm = load_model(name)
    if feature in DISTANT_FEATURES and all(layer.window for layer in lm.config.layers):
        pytest.skip("the document is beyond the windows of all layers together")
    if reason := get_expected_refusal(lm, feature):
        with pytest.raises(mti.MTIError, match=reason):
            FEATURE_CHECKS[feature](lm)
    else:
        FEATURE_CHECKS[feature](lm)
