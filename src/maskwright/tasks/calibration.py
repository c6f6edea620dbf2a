"""Temperature scaling (Guo et al., "On Calibration of Modern Neural Networks", 2017), and how well it has worked."""

import numpy as np

_BINS = 10
_SCALES = (0.05, 20.0)


def inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor on the logits [targets, classes] that gives the labels their highest likelihood."""
    from scipy import optimize, special  # slow to import

    if not (len(labels) and np.isfinite(logits).all()):
        return 1.0
    # As in Platt's scaling, n right answers show a chance of (n + 1) / (n + 2), and not certainty.
    doubt = 1 / (len(labels) + 2)
    rows = np.arange(len(labels))
    rivals = logits.copy()
    rivals[rows, labels] = logits.min(1)
    expected = np.mean((1 - doubt) * logits[rows, labels] + doubt * rivals.max(1), dtype=float)

    def loss(log_scale: float) -> float:
        scale = float(np.exp(log_scale))
        return float(special.logsumexp(scale * logits, axis=1).mean(dtype=float) - scale * expected)

    best = optimize.minimize_scalar(loss, bounds=np.log(_SCALES), method="bounded", options={"xatol": 1e-3})
    return float(np.exp(best.x))


def reliability(confidences: np.ndarray, is_right: np.ndarray) -> list[dict[str, float]]:
    """Return, for each tenth of the range that has any answers, their count, mean confidence and accuracy."""
    bins = np.minimum(_BINS * np.nan_to_num(confidences), _BINS - 1).astype(int)
    return [
        {
            "answers": int((bins == index).sum()),
            "confidence": float(confidences[bins == index].mean()),
            "accuracy": float(is_right[bins == index].mean()),
        }
        for index in np.unique(bins)
    ]


def expected_error(bins: list[dict[str, float]]) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    gaps = [abs(each["confidence"] - each["accuracy"]) for each in bins]
    return float(np.average(gaps, weights=[each["answers"] for each in bins]))
