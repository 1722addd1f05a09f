"""How a decoding step ran, in the report's words."""

REPLAYED = ""
REHEARSED = "each call of generate runs its first step before it records, and one more whenever its cache has to grow"


class NotReplayed(BaseException):
    """Says why the rest of a call decodes eagerly.

    It may be raised in the middle of the model's code, which must not catch it. So it is no Exception.
    """


def from_error(what_failed: str, error: Exception) -> NotReplayed:
    first_line = str(error).strip().partition("\n")[0]
    return NotReplayed(f"{what_failed} ({type(error).__name__}: {first_line[:120]})")
