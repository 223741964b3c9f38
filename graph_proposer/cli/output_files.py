"""Every file that a command writes is checked before the work starts, and written whole or not at all."""

import io
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHART_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def check_output(path: Path | None, others: Iterable[Path | None] = ()) -> None:
    """`others` are the files that the command reads or writes besides."""
    if path is None:
        return
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"Cannot write {str(path)!r}: name a file in a folder that exists.")
    if _is_stream(path):
        return
    if not os.access(path.resolve().parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"Cannot write {str(path)!r}: it or its folder is read-only.")
    if any(other.resolve() == path.resolve() for other in others if other):
        raise ValueError(f"Cannot write {str(path)!r}: the command also uses that file for something else.")


def check_chart(path: Path | None, others: Iterable[Path | None] = ()) -> None:
    if path and (path.suffix.lower() not in (".svg", ".png") or find_spec("matplotlib") is None):
        raise ValueError("--chart needs a name that ends in .svg or .png, and matplotlib installed.")
    check_output(path, others)


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, even if the disk fills up or the command is stopped."""
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            _replace(path.resolve(), content)  # a link goes on pointing at the file
    except OSError as error:
        raise ValueError(f"Cannot write {str(path)!r}: {error.strerror}.") from None


@contextmanager
def chart(
    path: Path, title: str, inches: tuple[float, float], rows: int = 1, columns: int = 1
) -> Iterator[list["Axes"]]:
    """Yields the plots to draw on, and then writes the picture."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(_CHART_STYLE):
        figure = Figure(figsize=inches, layout="constrained")
        figure.suptitle(title, parse_math=False, fontsize=10)
        yield list(figure.subplots(rows, columns, squeeze=False).flat)
        image = io.BytesIO()
        image_format = path.suffix.lower().removeprefix(".")
        figure.savefig(image, format=image_format, metadata={"Date": None} if image_format == "svg" else None)
    write_whole(path, image.getvalue())


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which cannot be replaced."""
    return path.exists() and not path.is_file()


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".graph-proposer-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            if path.exists():  # whoever could read the old file can read the new one, and no one else
                shutil.copymode(path, temporary)
                with suppress(PermissionError):
                    os.chown(temporary, -1, path.stat().st_gid)
                    os.chown(temporary, path.stat().st_uid, -1)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
