"""Our installed package as a wheel, and the versions of all that it needs. Neither takes a checkout or a network."""

import base64
import configparser
import hashlib
import importlib.util
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from crswin_nnunet import __version__
from crswin_nnunet.errors import CrswinError

_PACKAGE, _DISTRIBUTION = "crswin_nnunet", "crswin-nnunet"
_MAPPED = ("evaluation", "plans", "preprocessing", "trainers")  # An editable install keeps these outside the package.
_SHIPPED = (".py", ".typed", ".html", ".css", ".js", ".jinja")


def _installed(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise CrswinError(f"{name} is not installed here, so its version cannot be pinned. Install it.") from None


def _declared(name: str) -> list[str]:
    """An editable install runs today's code, but its metadata are those of the day on which it was installed."""
    checkout = configparser.ConfigParser(interpolation=None)
    if name == _DISTRIBUTION:
        checkout.read(Path(__file__).parents[2] / "setup.cfg", encoding="utf-8")
    if checkout.get("metadata", "name", fallback=None) == name:
        return checkout["options"]["install_requires"].strip().splitlines()
    return _installed(name).requires or []


def _needs(name: str, extra: str) -> Iterator[Requirement]:
    requirements = map(Requirement, _declared(name))
    return (one for one in requirements if not one.marker or one.marker.evaluate({"extra": extra}))


def installed_versions() -> dict[str, Version]:
    """Everything that our package needs, directly or not, in the version that is installed here."""
    seen: set[tuple[str, str]] = set()
    waiting = [(_DISTRIBUTION, "")]
    while waiting:
        for requirement in _needs(*waiting.pop()):
            wanted = {(str(canonicalize_name(requirement.name)), extra) for extra in ("", *requirement.extras)}
            waiting += wanted - seen
            seen |= wanted
    return {name: Version(_installed(name).version) for name, _ in sorted(seen)}


def _package_files() -> Iterator[tuple[str, bytes]]:
    for package in (_PACKAGE, *(f"{_PACKAGE}.{name}" for name in _MAPPED)):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).parent
        for path in folder.rglob("[!.]*"):
            if path.suffix in _SHIPPED:
                yield f"{package.replace('.', '/')}/{path.relative_to(folder).as_posix()}", path.read_bytes()


def _descriptions() -> dict[str, list[str]]:
    installed = _installed(_DISTRIBUTION)
    needs = [f"Requires-Dist: {requirement}" for requirement in _needs(_DISTRIBUTION, "")]
    return {
        "METADATA": ["Metadata-Version: 2.1", f"Name: {_DISTRIBUTION}", f"Version: {__version__}", *needs],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: crswin", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": (installed.read_text("entry_points.txt") or "").splitlines(),
    }


def _record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def write_wheel(folder: Path) -> Path:
    """Pack the code that is running now."""
    info = f"{_PACKAGE}-{__version__}.dist-info"
    files = dict(sorted(_package_files()))
    files |= {f"{info}/{name}": "\n".join([*lines, ""]).encode() for name, lines in _descriptions().items()}
    record = "".join(_record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    path = folder / f"{_PACKAGE}-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path
