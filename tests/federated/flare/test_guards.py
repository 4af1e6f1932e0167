"""Who may join, and what may be sent. Every server and kit here is made by these tests."""

import shutil
import stat
from datetime import UTC, datetime

import pytest

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.kits import Kit
from crswin_nnunet.federated.flare.provision import provision
from crswin_nnunet.files import read_json, write_json

ECHO_SITE = """
import pathlib, sys
from crswin_nnunet.federated.flare.kits import Kit
from crswin_nnunet.federated.flare.link import Link
try:
    kit = Kit.open(pathlib.Path(sys.argv[1]), "site")
    Link(kit, pathlib.Path(sys.argv[2]), lambda text: print(text, flush=True)).serve(bytes)
except Exception as error:
    print(error, flush=True)
    import os; os._exit(1)
"""
ADMIN = """
import json, pathlib, sys, time
from crswin_nnunet.federated.flare.admin import Administrator
def outcome(call):
    try:
        return f"accepted: {call()}"
    except Exception as error:
        return f"refused: {error}"
with Administrator(pathlib.Path(sys.argv[1])) as administrator:
    session = administrator.session
"""
HANDSHAKE = """
import json, socket, ssl, sys
def is_admitted(port, kit):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(f"{sys.argv[1]}/startup/rootCA.pem")
    if kit:
        context.load_cert_chain(f"{kit}/startup/client.crt", f"{kit}/startup/client.key")
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # in which the handshake includes the server's verdict
    try:
        context.wrap_socket(socket.create_connection(("localhost", port))).close()
    except (ssl.SSLError, ConnectionResetError):
        return False
    return True
print(json.dumps([[is_admitted(int(port), kit) for kit in (*sys.argv[1:3], None)] for port in sys.argv[3:]]))
"""
FRAMES = """
import json, pathlib, sys
from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey as Key, MessagePropKey, MessageType
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_const import STREAM_CHANNEL, StreamHeaderKey as Stream
from nvflare.private.defs import CellChannel, CellMessageHeaderKeys
from crswin_nnunet.federated.flare import hub, kits, link, mailboxes
kit = kits.Kit.open(pathlib.Path(sys.argv[1]), "server")
server = hub._Switchboard(kit, mailboxes.Mailboxes(list(kit.sites.values()), 60))._screen
site = link._only_replies
def passes(screen, party, inner, changes={}):
    headers = {Key.CHANNEL: STREAM_CHANNEL, Stream.CHANNEL: inner, Key.ORIGIN: party, Key.DESTINATION: "server"}
    frame = Message(headers | {CellMessageHeaderKeys.CLIENT_NAME: party, Key.MSG_TYPE: MessageType.REQ} | changes)
    frame.set_prop(MessagePropKey.COMMON_NAME, party)
    return screen(frame) is None
objects = {Stream.PAYLOAD_ENCODING: Encoding.FOBS}
print(json.dumps({
    "poll": passes(server, "north", "crswin"),
    "command": passes(server, kits.ADMIN, CellChannel.HCI),
    "reply": passes(site, "server", CellChannel.RETURN_ONLY),
    "without a certificate": passes(server, None, "crswin"),
    "under another's name": passes(server, "north", "crswin", {CellMessageHeaderKeys.CLIENT_NAME: "south"}),
    "from another's address": passes(server, "north", "crswin", {Key.ORIGIN: "south"}),
    "to another site": passes(server, "north", "crswin", {Key.DESTINATION: "south"}),
    "a site's command": passes(server, "north", CellChannel.HCI),
    "an administrator's poll": passes(server, kits.ADMIN, "crswin"),
    "an upload": passes(server, kits.ADMIN, CellChannel.AUX_COMMUNICATION),
    "objects to the server": passes(server, "north", "crswin", objects),
    "objects to a site": passes(site, "server", CellChannel.RETURN_ONLY, objects),
    "a command to a site": passes(site, "server", None, {Key.CHANNEL: CellChannel.CLIENT_MAIN}),
}))
"""


@pytest.fixture(scope="module")
def kits(network):
    return network.provision("kits", "north", "St Mary's")


@pytest.fixture(scope="module")
def foreign(network):
    """Kits with the same names and address, from another provisioning."""
    return network.provision("foreign", "north", port=8002)


@pytest.fixture(scope="module")
def server(network, kits):
    process = network.start(network.crswin("server", kits / "server", "-o", network.folder / "server"))
    network.until(lambda: "Serving" in process.said(), process)
    return process


@pytest.fixture
def job(tmp_path):
    """A valid FLARE job that ships one harmless Python file."""
    folder = tmp_path / "job"
    write_json(folder / "meta.json", {"name": "job", "deploy_map": {"app": ["@ALL"]}, "min_clients": 1})
    write_json(folder / "app/config/config_fed_server.json", {"format_version": 2, "workflows": []})
    write_json(folder / "app/config/config_fed_client.json", {"format_version": 2, "executors": []})
    (folder / "app/custom").mkdir()
    (folder / "app/custom/greeting.py").write_text("GREETING = 'hello'\n")
    return folder


def sites_of(network, kits):
    return network.json(network.crswin("status", kits / "admin", "--json"))["sites"]


def test_kits_are_private_and_hold_no_secret_of_another_party(kits):
    assert all(stat.S_IMODE(path.stat().st_mode) in (0o600, 0o700) for path in (kits, *kits.rglob("*")))
    keys = [file for file in kits.rglob("*") if file.is_file() and b"PRIVATE KEY" in file.read_bytes()]
    assert len({file.read_bytes() for file in keys}) == len(keys) == len(list(kits.iterdir())) == 4
    assert Kit.open(kits / "north", "site").sites == {"north": "north"}
    assert list(Kit.open(kits / "server", "server").sites.values()) == ["north", "St Mary's"]


def test_the_sites_share_the_aggregation_secret_and_the_server_has_none(kits):
    tenseal = pytest.importorskip("tenseal")
    contexts = {file.parts[-3]: file.read_bytes() for file in kits.rglob("*.tenseal")}
    assert not tenseal.context_from(contexts.pop("server")).has_secret_key()
    assert len(contexts) == 2
    assert set(contexts.values()) == {Kit.open(kits / "north", "site").aggregation_key.read_bytes()}
    assert tenseal.context_from(contexts["north"]).has_secret_key()


def expire(kit):
    write_json(
        kit / "kit.json", read_json(kit / "kit.json") | {"expires": datetime(2020, 1, 2, tzinfo=UTC).isoformat()}
    )


@pytest.mark.parametrize(
    ("damage", "role", "message"),
    [
        (lambda kit: None, "server", "is a kit for the role site"),
        (lambda kit: (kit / "kit.json").unlink(), "site", "is not a kit"),
        (lambda kit: (kit / "kit.json").write_text("[]"), "site", "damaged or of another release"),
        (lambda kit: (kit / "startup/client.key").write_text(""), "site", "missing, damaged"),
        (lambda kit: (kit / "startup/client.key").chmod(0o644), "site", "open to other users. Run: chmod"),
        (expire, "site", "expired on 2020-01-02"),
    ],
)
def test_a_kit_that_cannot_serve_is_refused_with_its_cause(kits, tmp_path, damage, role, message):
    damage(shutil.copytree(kits / "north", tmp_path / "kit"))
    with pytest.raises(CrswinError, match=message):
        Kit.open(tmp_path / "kit", role)


@pytest.mark.parametrize(
    ("host", "sites", "port", "message"),
    [
        ("https://localhost", ["a"], 8002, "without a scheme or a port"),
        ("localhost", ["a"], 70000, "not a port"),
        ("localhost", [" "], 8002, "printable name"),
        ("localhost", ["North", "north"], 8002, "north is given twice"),
        ("localhost", ["localhost"], 8002, "localhost is given twice"),
    ],
)
def test_provisioning_refuses_bad_input_before_it_starts_flare(network, tmp_path, host, sites, port, message):
    with pytest.raises(CrswinError, match=message):
        provision(tmp_path / "kits", host, sites, port)
    assert not list(tmp_path.iterdir())


def test_kits_are_never_overwritten(network, kits):
    command = network.crswin("provision", "-o", kits, "--host", "localhost", "--site", "north")
    assert "not an empty folder" in network.run(command, code=1)


def test_a_site_with_a_foreign_certificate_never_joins(network, kits, foreign, server, hospitals, tmp_path):
    said = network.run(network.crswin("site", foreign / "north", hospitals["north"], "-o", tmp_path / "work"), code=1)
    assert "All kits must come from one provisioning" in said
    assert "one provisioning" in network.run(network.crswin("status", foreign / "admin"), code=1)
    # That was the site's caution. Each of the server's ports must also refuse a site that would trust it.
    ports = network.ports_of(server)
    assert set(ports.values()) == {"127.0.0.1"}
    verdicts = network.json(network.python(HANDSHAKE, kits / "north", foreign / "north", *ports))
    assert verdicts == [[True, False, False]] * len(ports)
    assert sites_of(network, kits)["north"] == "away"


def test_frames_beyond_a_party_s_role_are_dropped(network, kits):
    verdicts = network.json(network.python(FRAMES, kits / "server"))
    assert {name for name, passes in verdicts.items() if passes} == {"poll", "command", "reply"}
    assert len(verdicts) == 13


def test_of_two_processes_with_one_kit_the_later_stays(network, kits, server, tmp_path):
    first = network.start(network.python(ECHO_SITE, kits / "north", tmp_path / "first.log"))
    network.until(lambda: "Connected" in first.said(), first)
    second = network.start(network.python(ECHO_SITE, kits / "north", tmp_path / "second.log"))
    network.until(lambda: first.poll() is not None, second)
    assert "Another process has joined" in first.said()
    assert sites_of(network, kits)["north"] == "ready"
    second.kill()


def test_the_server_refuses_a_job_with_code_and_shell_commands(network, kits, server, job):
    attempts = """
    print(json.dumps([
        outcome(lambda: session.submit_job(sys.argv[2])),
        outcome(lambda: session.ls_target("server")),
        outcome(administrator.status),
    ]))"""
    submitted, listed, status = network.json(network.python(ADMIN + attempts, kits / "admin", job))
    assert submitted.startswith("refused") and "submit_job" in submitted
    assert listed.startswith("refused") and "ls not found" in listed
    assert status.startswith("accepted")
    assert {file.name for file in (network.folder / "server").rglob("[!.]*") if file.is_file()} == {
        "flare.log",
        "audit.log",
    }


def test_a_site_takes_no_job_or_shell_command_from_a_stock_server_that_allows_them(network, job, tmp_path):
    kits = network.provision("permissive", "north", port=8012)
    local = kits / "server" / "local"
    components = {
        "job_scheduler": ("nvflare.app_common.job_schedulers.job_scheduler.DefaultJobScheduler", {}),
        "job_store": ("nvflare.app_common.storages.filesystem_storage.FilesystemStorage", {}),
        "job_manager": ("nvflare.apis.impl.job_def_manager.SimpleJobDefManager", {"uri_root": str(tmp_path / "jobs")}),
    }
    listed = [{"id": name, "path": path, "args": args} for name, (path, args) in components.items()]
    write_json(local / "resources.json", {"format_version": 2, "servers": [{"admin_timeout": 3}], "components": listed})
    write_json(local / "authorization.json", {"format_version": "1.0", "permissions": {"project_admin": "any"}})
    write_json(local / "log_config.json", {"version": 1})
    launcher = "import runpy; runpy.run_module('nvflare.private.fed.app.server.server_train', run_name='__main__')"
    variables = ("secure_train=true", "org=crswin", "config_folder=config")
    stock = network.start(network.python(launcher, "-m", kits / "server", "-s", "fed_server.json", "--set", *variables))
    network.until(lambda: 8012 in network.ports_of(stock), stock)
    site = network.start(network.python(ECHO_SITE, kits / "north", tmp_path / "site.log"))
    attempts = """
    while not session.get_connected_client_list():
        time.sleep(0.1)
    job = session.submit_job(sys.argv[2])
    listings = [outcome(lambda: session.ls_target(party)) for party in ("server", "north")]
    while not (meta := session.get_job_meta(job)).get("schedule_history"):
        time.sleep(0.1)
    print(json.dumps([*listings, meta]))"""
    at_server, at_site, meta = network.json(network.python(ADMIN + attempts, kits / "admin", job))
    assert "startup" in at_server
    assert "startup" not in at_site
    assert meta["status"] == "SUBMITTED"
    assert "not enough sites" in meta["schedule_history"][0]
    assert not list((kits / "north").rglob("*.py"))
    assert site.poll() is None
