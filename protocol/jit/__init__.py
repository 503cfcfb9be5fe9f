"""Support for numba: the kernel decorator, its disk cache, and SIMD intrinsics."""
