"""Which execution providers exist."""

CPU = "CPUExecutionProvider"


def known() -> list[str]:
    return [CPU]


def available() -> list[str]:
    """Those that can run on this machine, best first."""
    return [CPU]
