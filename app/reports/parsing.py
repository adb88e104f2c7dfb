"""What the parsers of typed input share, for the CLI and the API.

They accept only the documented forms, and reject text that has two interpretations. `label` is the
name of the option or field, for error messages.
"""

MAX_INPUT_LENGTH = 100


class InvalidInputError(ValueError):
    """Its message is the reason, as a phrase that follows the input."""


def quote_input(text: str) -> str:
    return repr(text.strip()[:MAX_INPUT_LENGTH])
