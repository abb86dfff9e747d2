"""These tests need CUDA, and neither MLflow nor a network."""

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")
