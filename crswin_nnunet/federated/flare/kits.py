"""A kit: the certificates and the address with which one party joins a federation."""

import importlib.util
import socket
import ssl
import stat
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json

MANIFEST = "kit.json"
PROJECT = "crswin"
ADMIN = "admin@crswin.invalid"  # FLARE wants an administrator's name to look like an address
Role = Literal["server", "site", "admin"]
_CONNECT_SECONDS = 20


def require_flare() -> None:
    if sys.platform != "linux":
        raise CrswinError("NVIDIA FLARE runs on Linux only. On one machine, the embedded engine needs no FLARE.")
    if importlib.util.find_spec("nvflare") is None:
        raise CrswinError("NVIDIA FLARE is not installed. Run: pip install 'crswin-nnunet[flare]'")


class Kit(BaseModel):
    """FLARE's startup kit, and what our manifest says of it."""

    folder: Path = Field(exclude=True)
    version: Literal[1] = 1
    role: Role
    identity: str  # the name in the certificate
    server: str  # the name in the server's certificate
    host: str
    port: int
    expires: AwareDatetime
    sites: dict[str, str]  # names by identity: a site's kit lists that site alone

    @classmethod
    def open(cls, folder: Path, role: Role) -> Self:
        require_flare()
        if not ((folder / MANIFEST).is_file() and (folder / "local").is_dir()):
            raise CrswinError(f"{folder} is not a kit. Give the {role} folder that `crswin federate provision` made.")
        try:
            kit = cls.model_validate({**read_json(folder / MANIFEST), "folder": folder.resolve()})
        except (ValidationError, TypeError):
            raise CrswinError(f"{folder / MANIFEST} is damaged or of another release. Copy the kit anew.") from None
        if kit.role != role:
            raise CrswinError(f"{folder} is a kit for the role {kit.role}. This command needs one for the role {role}.")
        kit._check_files()
        if kit.expires < datetime.now(UTC):
            raise CrswinError(f"{folder} expired on {kit.expires:%Y-%m-%d}. Provision new kits for all parties.")
        return kit

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def authority(self) -> Path:
        return self.folder / "startup" / "rootCA.pem"

    @property
    def certificate(self) -> Path:
        return self.folder / "startup" / ("server.crt" if self.role == "server" else "client.crt")

    @property
    def key(self) -> Path:
        return self.certificate.with_suffix(".key")

    @property
    def aggregation_key(self) -> Path | None:
        """The secret that the sites share for secure aggregation, if TenSEAL was there to make one."""
        path = self.folder / "startup" / "client_context.tenseal"
        return path if path.exists() else None

    def _check_files(self) -> None:
        try:
            self._tls()
        except OSError:
            raise CrswinError(
                f"The certificates in {self.key.parent} are missing, damaged or not yours to read. Copy the kit anew."
            ) from None
        for secret in (self.key, self.aggregation_key):
            if secret and secret.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise CrswinError(f"{secret} is open to other users. Run: chmod -R go-rwx {self.folder}")

    def _tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # FLARE compares the certificate's name itself
        context.load_verify_locations(self.authority)
        context.load_cert_chain(self.certificate, self.key)
        return context

    def obstacle(self) -> str | None:
        """Why the server cannot be reached now, which FLARE does not tell. A server that is not ours is an error."""
        try:
            with (
                socket.create_connection((self.host, self.port), _CONNECT_SECONDS) as plain,
                self._tls().wrap_socket(plain),
            ):
                return None
        except ssl.SSLCertVerificationError as error:
            raise CrswinError(
                f"The certificate at {self.address} does not fit the kit {self.folder}: {error.verify_message}. "
                "All kits must come from one provisioning, the clock must be right, and no proxy may open the traffic."
            ) from None
        except OSError as error:
            return f"{self.address} cannot be reached: {error.strerror or error}"
