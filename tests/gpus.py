"""The GPUs of this machine. Tests of a device also run on each of them."""

import os

import torch

# By default a convolution on CUDA keeps 10 bits of each factor, too few to compare with the CPU.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

GPUS = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
