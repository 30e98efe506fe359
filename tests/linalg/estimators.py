"""Fits scikit-learn's estimators on a device and on NumPy arrays, and compares: `python estimators.py DEVICE DTYPE`."""

import os
import sys

os.environ["SCIPY_ARRAY_API"] = "1"  # before SciPy is imported

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture

import ext

# An estimator, its method that takes samples, and what it learns.
ESTIMATORS = [
    (PCA(3, svd_solver="full"), "transform", "components_ explained_variance_"),
    (PCA(3, svd_solver="covariance_eigh"), "transform", "components_ explained_variance_"),
    (PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0), "transform", "components_"),
    (Ridge(solver="svd"), "predict", "coef_ intercept_"),
    (LinearDiscriminantAnalysis(), "predict_proba", "coef_ intercept_"),
    (GaussianMixture(3, init_params="random", random_state=0, max_iter=5, tol=0), "score_samples", "covariances_"),
]


def learnt(estimator, method, names, x, y):
    fitted = sklearn.clone(estimator).fit(x, y)
    return [getattr(fitted, method)(x), *(getattr(fitted, name) for name in names.split())]


def compare(device, dtype):
    rng, labels = np.random.default_rng(0), np.arange(120) % 3
    samples = (rng.standard_normal((120, 6)) * np.arange(1, 7) + 3 * rng.standard_normal((3, 6))[labels]).astype(dtype)
    x, y = (ext.asarray(each, device=device) for each in (samples, labels))
    for case in ESTIMATORS:
        expected = learnt(*case, samples, labels)
        with sklearn.config_context(array_api_dispatch=True):
            found = learnt(*case, x, y)
        for mine, theirs in zip(found, expected):
            assert mine.device is x.device, case
            bound = 500 * np.finfo(dtype).eps * abs(theirs).max()
            np.testing.assert_allclose(mine.numpy(), theirs, rtol=0, atol=bound, err_msg=str(case))
        print(f"{case[0]!r} agrees")


if __name__ == "__main__":
    compare(*sys.argv[1:])
