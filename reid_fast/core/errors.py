"""The exception for problems that the user can put right."""


class ReidError(Exception):
    """A problem with the input or the set-up. The message gives the cause, then the remedy."""


OUT_OF_MEMORY = (
    "There is too little memory. Close other programs, load one modality only, "
    "or build the bundle with a smaller --max-batch or --memory."
)
