trainer:
  callbacks+:
    - class_path: torchcp_lite.callbacks.CalibrationCallback
      init_args:
        calibrator:
          class_path: torchcp_lite.PlattScaling
