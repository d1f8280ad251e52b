"""xFormers and FlashAttention, as shims over foveal. They translate arguments and hold no kernels.

Import them from here, as in `from foveal.compat import xformers`, or call `install()` and keep the original names.
"""

from ._install import install

__all__ = ["install"]
