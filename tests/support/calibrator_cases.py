"""The calibrators that the tests of every calibrator, and of devices, go through."""

import torchcp_lite as cp

ANY, BINARY = (1, 2, 5), (1, 2)
#: How to build each from options, and the sizes of class axis that it takes.
CALIBRATORS = {
    "temperature": (cp.TemperatureScaling, ANY),
    "platt": (cp.PlattScaling, ANY),
    "isotonic": (cp.IsotonicCalibration, ANY),
    "vector": (cp.VectorScaling, ANY),
    "venn_abers": (cp.VennAbers, BINARY),
    "auto": (cp.AutoCalibration, ANY),
    "undersampling": (lambda **o: cp.UndersamplingCorrection(0.5, **o), BINARY),
    "chain": (
        lambda **o: cp.Chain([cp.UndersamplingCorrection(0.5), cp.PlattScaling()], **o),
        BINARY,
    ),
}
