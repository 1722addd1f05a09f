"""Why a call runs its block's own forward."""


class Refusal(Exception):
    """Its text goes into the report. It says what happened and, where the user can do something, what."""

    def __init__(self, reason: str, tries_parts: bool = True) -> None:
        super().__init__(reason)
        self.reason = reason
        self.tries_parts = tries_parts  # whether the block's children may be captured in its place

    def confirm(self) -> None:
        """Called once the block's own forward has served the call without raising."""
