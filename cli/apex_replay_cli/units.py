"""Numbers as people read them."""


def size(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size_bytes) >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def real(value: float, digits: int = 4) -> str:
    """To so many significant digits, with an exponent only if it is tiny or huge."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.9g}"


def rate(value: float) -> str:
    """A slow rate or a small ratio must not read as 0."""
    return real(value, 3) if value < 100 else f"{value:,.0f}"


def duration(seconds: float) -> str:
    for unit, scale in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds * 1e6:.0f} us"
