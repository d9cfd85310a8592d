"""LightningCLI and config files.

The callbacks are set up in YAML files from the folder `configs/`, which has one for each common
method. The `test` command logs metrics and plots, such as this reliability diagram.

python -m examples.cli fit -c configs/base.yaml -c configs/lac.yaml
python -m examples.cli test -c configs/base.yaml -c configs/lac.yaml --ckpt_path PATH
"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(save_config_kwargs={"overwrite": True})
