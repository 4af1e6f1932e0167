"""Makes one kit for each party, with FLARE's own builders."""

import hashlib
import importlib.util
import logging
import re
import shutil
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare import policy
from crswin_nnunet.federated.flare.kits import ADMIN, MANIFEST, PROJECT, Kit, Role, require_flare
from crswin_nnunet.files import atomic_folder, require_new, write_json

PORT = 8002
_HOST = re.compile(r"(?!.{254})[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"(?!(server|admin)$)[a-z0-9][a-z0-9_-]{0,62}", re.IGNORECASE | re.ASCII)


def provision(folder: Path, host: str, sites: Sequence[str], port: int = PORT) -> list[Kit]:
    """Write the kits of the server, the administrator and each site into the new ``folder``.

    The key of the certificate authority is discarded, so nobody can add a party to these kits.
    """
    require_flare()
    _check(folder, host, sites, port)
    names = {identity_of(site): site for site in sites}
    with atomic_folder(folder.resolve()) as partial:
        partial.chmod(0o700)
        built, server = _build(partial / ".flare", host, port, list(names))
        parties: list[tuple[Role, str, str]] = [("server", server, "server"), ("admin", ADMIN, "admin")]
        parties += [("site", identity, identity) for identity in names]
        kits = []
        for role, identity, place in parties:
            (built / identity).rename(partial / place)
            listed = {identity: names[identity]} if role == "site" else names
            manifest: dict[str, Any] = {
                "role": role,
                "identity": identity,
                "server": server,
                "host": host,
                "port": port,
            }
            kits.append(Kit(folder=folder / place, sites=listed, expires=_expiry(partial / place), **manifest))
            _finish(partial / place, kits[-1], len(sites))
        shutil.rmtree(partial / ".flare")
    return kits


def identity_of(site: str) -> str:
    """The site's name in its certificate and as a folder, where FLARE allows few characters."""
    return site if _PLAIN_NAME.fullmatch(site) else f"site-{hashlib.sha256(site.encode()).hexdigest()[:8]}"


def _check(folder: Path, host: str, sites: Sequence[str], port: int) -> None:
    require_new(folder)
    if not _HOST.fullmatch(host):
        raise CrswinError(f"{host!r} is not a host name or an IPv4 address. Give it without a scheme or a port.")
    if not 0 < port < 2**16:
        raise CrswinError(f"{port} is not a port. Choose one from 1 to 65535.")
    if not sites or not all(site.strip() and site.isprintable() for site in sites):
        raise CrswinError("Name at least one site, and give each a printable name.")
    folded = [name.casefold() for site in sites for name in {site, identity_of(site)}]
    if twice := sorted({name for name in folded if folded.count(name) > 1} | {host.casefold()} & set(folded)):
        raise CrswinError(f"Each party needs a name of its own, but {', '.join(twice)} is given twice.")


def _build(workspace: Path, host: str, port: int, sites: Sequence[str]) -> tuple[Path, str]:
    """The folder of FLARE's kits, and the name in the server's certificate."""
    from nvflare.lighter.constants import CtxKey
    from nvflare.lighter.entity import Participant, Project
    from nvflare.lighter.provisioner import Provisioner

    server = Participant("server", host, PROJECT, {"fed_learn_port": port})
    admin = Participant("admin", ADMIN, PROJECT, {"role": policy.ADMIN_ROLE})
    project = Project(PROJECT, "", [server, admin, *(Participant("client", site, PROJECT) for site in sites)])
    context = Provisioner(str(workspace), _builders()).provision(project, logger=logging.getLogger("nvflare"))
    if context.get(CtxKey.BUILD_ERROR):
        raise CrswinError(f"FLARE could not make the kits: {' '.join(context.get_errors())}")
    return Path(context.get_result_location()), server.name


def _builders() -> list[Any]:
    from nvflare.lighter.impl.cert import CertBuilder
    from nvflare.lighter.impl.static_file import StaticFileBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder

    builders = [WorkspaceBuilder(), StaticFileBuilder(config_folder="config"), CertBuilder()]
    if importlib.util.find_spec("tenseal"):
        from nvflare.lighter.impl.he import HEBuilder

        from crswin_nnunet.federated.privacy.settings import CKKS_PARAMETERS

        builders.append(HEBuilder(**CKKS_PARAMETERS))
    return builders


def _expiry(kit: Path) -> datetime:
    from nvflare.lighter.utils import load_crt

    return load_crt(kit / "startup" / "rootCA.pem").not_valid_after_utc


def _finish(folder: Path, kit: Kit, sites: int) -> None:
    """Replace FLARE's launchers and default policy, and close the kit to other users."""
    for launcher in [path for path in folder.rglob("*") if path.suffix in (".sh", ".ipynb", ".txt")]:
        launcher.unlink()
    if kit.role != "admin":
        shutil.rmtree(folder / "local")
        write_json(folder / "local" / "resources.json", policy.resources(kit.role, sites))
        write_json(folder / "local" / "authorization.json", policy.authorization(kit.role))
        write_json(folder / "local" / "comm_config.json", policy.CONNECTIONS)
    write_json(folder / MANIFEST, kit.model_dump(mode="json"))
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
