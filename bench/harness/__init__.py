"""How anything is timed, compared and shown. The sections say what."""
