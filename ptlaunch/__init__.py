"""The entrypoint of a PyTorch training container."""

__version__ = "0.3.0"
