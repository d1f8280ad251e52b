"""Imported before PyTorch, which warns if NumPy is missing. Neither it nor foveal needs NumPy."""

import warnings

warnings.filterwarnings("ignore", "Failed to initialize NumPy: No module named 'numpy'", UserWarning)
