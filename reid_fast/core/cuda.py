"""What training and the GPU back ends share of CUDA, without torch."""

import ctypes
import threading

# Waiting for the whole GPU spoils a CUDA graph that another thread is recording, so the two take turns.
CAPTURING = threading.Lock()


def has_gpu() -> bool:
    """Ask the driver itself: importing torch is slow, and TensorRT can crash where there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
