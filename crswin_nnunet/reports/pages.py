"""Self-contained HTML pages. A template extends ``page.html`` and draws with the macros of ``parts.html``."""

import base64
import hashlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from crswin_nnunet import __version__
from crswin_nnunet.files import atomic_file

_FOLDER = Path(__file__).parent


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")


def write_page(path: Path, template: str, *, title: str, **content: Any) -> None:
    """Fill ``template`` and write it atomically. All text is escaped, and the page may load nothing."""
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = _base64
    style, script = ((_FOLDER / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    shared = {"style": style, "script": script, "script_hash": _base64(hashlib.sha256(script.encode()).digest())}
    page = environment.get_template(template).stream(title=title, version=__version__, **shared, **content)
    with atomic_file(path) as partial:
        page.dump(str(partial), encoding="utf-8", errors="backslashreplace")
