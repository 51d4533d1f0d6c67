"""The errors that shrink raises, each with the command's exit status."""

import itertools

# What TensorFlow and CUDA say, in errors of many classes, when they find no room.
_OUT_OF_MEMORY = (
    "RESOURCE_EXHAUSTED",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "Cannot parse tensor",  # a constant
    "Dst tensor is not initialized",  # a copy to the card
    "Failed to determine best cudnn",  # autotuning
    "No algorithm worked",
)


class ShrinkError(Exception):
    """The base of every error that shrink raises."""

    exit_status = 1


class InputError(ShrinkError, ValueError):
    """A model, data file or option cannot be used."""

    exit_status = 2


class BudgetError(ShrinkError):
    """No plan fits. `smallest_bytes` is the least budget that the allowed passes reach."""

    exit_status = 3

    def __init__(self, message: str, smallest_bytes: int) -> None:
        super().__init__(message, smallest_bytes)
        self.smallest_bytes = smallest_bytes

    def __str__(self) -> str:
        return str(self.args[0])


class ValidationError(ShrinkError):
    """Plans fit, but none passed validation."""

    exit_status = 4


class ExportError(ShrinkError):
    """No correct ONNX file could be written."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of our messages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Keras opens with the layer's name and puts the cause, in bold, on the next line.
    causes = [line for line in lines if not line.startswith(("Exception encountered", "in user"))]
    # TensorFlow opens with a traceback, and puts the cause just before the node's name.
    causes[:0] = [line for line, node in itertools.pairwise(lines) if node.startswith("[[{{node")]
    gist = causes[0] if causes else type(error).__name__
    return gist.replace("\x1b[1m", "").replace("\x1b[0m", "")[:300]
