"""Making and saving figures, without a screen and without pyplot's global state."""

from pathlib import Path
from typing import TYPE_CHECKING

from loftnn.errors import InputError
from loftnn.files import PathLike, atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
GREY = "#999999"


def new_figure(width_inches: float, height_inches: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("Pictures need matplotlib: pip install matplotlib") from None
    return Figure((width_inches, height_inches), dpi=110, layout="constrained")


def escape_math(text: str) -> str:
    """Escapes dollar signs, between which matplotlib would read a formula."""
    return text.replace("$", r"\$")


def check_format(path: PathLike) -> None:
    """Raises unless the path ends in one of `FORMATS`."""
    if Path(path).suffix.lower() not in FORMATS:
        raise InputError(f"Cannot draw into {path}. End its name in {', '.join(FORMATS)}.")


def save(figure: "Figure", path: PathLike) -> None:
    check_format(path)
    with atomic_write(path) as partial:
        figure.savefig(partial)
