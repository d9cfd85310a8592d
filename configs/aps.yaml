trainer:
  callbacks+:
    - class_path: torchcp_lite.callbacks.ConformalCallback
      init_args:
        rule:
          class_path: torchcp_lite.SplitConformal
          init_args:
            alpha: 0.1
            score:
              class_path: torchcp_lite.APS
        calibrator:
          class_path: torchcp_lite.TemperatureScaling
