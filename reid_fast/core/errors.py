"""The exception for problems that the user can put right."""


class ReidError(Exception):
    """A problem with the input or the set-up. The message gives the cause, then the remedy."""


OUT_OF_MEMORY = (
    "There is too little memory. Close other programs, load one modality only, "
    "or build the bundle with a smaller --max-batch or --memory."
)


def cuda_failure(cause: object) -> ReidError:
    return ReidError(
        f"CUDA failed ({cause}). Check the driver with nvidia-smi, and that cuda-bindings or pycuda "
        "is for the same major CUDA version."
    )
