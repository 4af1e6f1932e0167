"""FLARE's settings for each party. A site's hold even if somebody starts its kit with FLARE's own launcher."""

from typing import Any

from crswin_nnunet.federated.flare.kits import Role

ADMIN_ROLE = "project_admin"
COMMANDS = {name: f"crswin_{name}" for name in ("start", "status", "stop")}
_DENIED = ("submit_job", "clone_job", "manage_job", "download_job", "operate", "shell_commands", "byoc")
_YEAR = 366 * 24 * 3600

CONNECTIONS = {
    "allow_adhoc_conns": False,
    # FLARE opens a second port for the processes of its jobs, by default without TLS.
    "internal": {"scheme": "stcp", "resources": {"host": "localhost", "connection_security": "mtls"}},
    # Its defaults are for 25 Gbit/s: it confirms every 16 MB, and sends again whatever is not confirmed within 5 s,
    # which floods a hospital's line. Here each megabyte is confirmed, which is also a sign of life.
    "streaming_window_size": 16 * 2**20,
    "streaming_ack_interval": 2**20,
    "streaming_retry_wait": 600,
}


def authorization(role: Role) -> dict[str, Any]:
    granted = dict.fromkeys(COMMANDS.values(), "any") if role == "server" else {}
    return {"format_version": "1.0", "permissions": {ADMIN_ROLE: dict.fromkeys(_DENIED, "none") | granted}}


def resources(role: Role, sites: int) -> dict[str, Any]:
    """No component is listed: so there is no job store, snapshot store, job launcher or log streamer."""
    closed = {"format_version": 2, "class_list_enforcement_mode": "enforce", "class_allow_list": [], "components": []}
    if role == "site":
        return closed | {"allow_log_streaming": False}
    # Our own calls show who is alive, so FLARE's heartbeats are not sent.
    return closed | {"servers": [{"max_num_clients": sites, "heart_beat_timeout": _YEAR, "admin_storage": "transfer"}]}
