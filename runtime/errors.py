"""What can go wrong between a valid input and its result."""

from ..tasks.errors import MaskwellError


class UnknownModelError(MaskwellError, LookupError):
    """No model or version has that name."""


class ModelError(MaskwellError):
    """A stored model that cannot be written, loaded or trusted on this machine."""


class OverloadedError(MaskwellError):
    """The queue is full. The same request can succeed later."""
