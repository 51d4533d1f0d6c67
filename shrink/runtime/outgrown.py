"""The warning that a rewritten model gives when it leaves its plan."""

import warnings


class ShrinkWarning(UserWarning):
    """A model may outgrow its budget, or has changed in a way that its user must know."""


def warn_outgrown(cause: str, cure: str = "Call shrink.rewrite on it again") -> None:
    message = f"This model may need more memory than its budget: {cause}. {cure} to plan for that."
    warnings.warn(message, ShrinkWarning, stacklevel=3)
