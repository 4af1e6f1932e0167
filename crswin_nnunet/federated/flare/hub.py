"""FLARE's server in this process, cut down to the sites' two calls and the administrator's three commands."""

import argparse
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nvflare.apis.fl_constant import CellMessageAuthHeaderKey, FLContextKey, SiteType
from nvflare.apis.workspace import Workspace
from nvflare.fuel.f3.cellnet.defs import CellChannel, CellChannelTopic, MessageHeaderKey, MessagePropKey, ReturnCode
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_const import STREAM_CHANNEL, StreamHeaderKey
from nvflare.fuel.hci.conn import Connection
from nvflare.fuel.hci.proto import MetaStatusValue, make_meta
from nvflare.fuel.hci.reg import CommandModule, CommandModuleSpec, CommandSpec
from nvflare.fuel.hci.server.authz import PreAuthzReturnCode
from nvflare.fuel.hci.server.constants import ConnProps
from nvflare.private.fed.app.fl_conf import FLServerStarterConfiger
from nvflare.private.fed.app.utils import create_admin_server
from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize, security_init

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare import policy, wire
from crswin_nnunet.federated.flare.kits import ADMIN, PROJECT, Kit
from crswin_nnunet.federated.flare.mailboxes import Mailboxes, Replaced

Command = Callable[[Any], dict[str, Any]]  # from JSON to JSON
_REGISTRATION = {(CellChannel.SERVER_MAIN, topic) for topic in (CellChannelTopic.Challenge, CellChannelTopic.Register)}


def open_hub(kit: Kit, folder: Path, mailboxes: Mailboxes, commands: Mapping[str, Command]) -> None:
    """Listen on the kit's port for the rest of the process's life. FLARE's own files go to ``folder``."""
    _check_port(kit)
    workspace = _workspace(kit, folder)
    wire.keep_log(folder / "flare.log")
    nvflare_fobs_initialize()
    # These are the steps of FLARE's launcher, which would also take over the main thread and the working folder.
    variables = ["secure_train=true", f"org={PROJECT}", "config_folder=config"]
    arguments = argparse.Namespace(workspace=str(folder), set=variables, config_folder="config", job_id=None)
    wire.confine_settings(kit)
    setup = FLServerStarterConfiger(workspace, arguments, variables)
    setup.configure()
    security_init(True, PROJECT, workspace, setup.app_validator, SiteType.SERVER)
    setup.deployer.cmd_modules = [_Commands(commands)]  # in place of FLARE's, which run jobs and shell commands
    server = setup.deployer.deploy(arguments)
    _Switchboard(kit, mailboxes).attach(server.cell)
    admin_server = create_admin_server(server, setup.config_data["servers"][0], arguments)
    admin_server.start()
    server.set_admin_server(admin_server)
    with server.engine.new_context() as context:  # with these two, registration opens
        context.set_prop(FLContextKey.SERVER_CONFIG, setup.deployer.server_config, private=True, sticky=True)
        context.set_prop(FLContextKey.SECURE_MODE, True, private=True, sticky=True)


def _check_port(kit: Kit) -> None:
    """FLARE would try again for ever, in silence."""
    try:
        socket.create_server(("127.0.0.1", kit.port)).close()
    except OSError as error:
        raise CrswinError(
            f"The port {kit.port} cannot be opened: {error.strerror}. Free it, or provision with another --port."
        ) from None


def _workspace(kit: Kit, folder: Path) -> Workspace:
    """FLARE wants its kit inside its folder. Links keep the kit unchanged, and let a new one take its place."""
    for part in ("startup", "local"):
        (folder / part).unlink(missing_ok=True)
        (folder / part).symlink_to(kit.folder / part)
    return Workspace(str(folder), SiteType.SERVER)


class _Switchboard:
    """Lets in only what a party's certificate entitles it to, and takes the sites' calls to their mailboxes."""

    def __init__(self, kit: Kit, mailboxes: Mailboxes) -> None:
        self.sites, self.mailboxes = kit.sites, mailboxes

    def attach(self, cell: Any) -> None:
        cell.core_cell.add_incoming_filter(channel="*", topic="*", cb=self._screen)
        cell.register_request_cb(channel=wire.CHANNEL, topic=wire.POLL, cb=self._poll)
        cell.register_request_cb(channel=wire.CHANNEL, topic=wire.ANSWER, cb=self._answer)

    def _screen(self, frame: Message) -> Message | None:
        """FLARE drops the frame if this returns anything. It would pass frames from one site to another."""
        party = frame.get_prop(MessagePropKey.COMMON_NAME)
        if frame.get_header(MessageHeaderKey.DESTINATION) != FQCN.ROOT_SERVER or not self._entitled(party, frame):
            return make_reply(ReturnCode.UNAUTHENTICATED)
        if party in self.sites:
            self.mailboxes.hear(self.sites[party])
        return None

    def _entitled(self, party: str | None, frame: Message) -> bool:
        channel, topic = frame.get_header(MessageHeaderKey.CHANNEL), frame.get_header(MessageHeaderKey.TOPIC)
        if (channel, topic) in _REGISTRATION:
            return party == ADMIN or party in self.sites
        if channel != STREAM_CHANNEL or frame.get_header(CellMessageAuthHeaderKey.CLIENT_NAME) != party:
            return False
        inner = frame.get_header(StreamHeaderKey.CHANNEL)  # only the first frame of a stream names it
        if party == ADMIN:
            return inner in (None, CellChannel.HCI, CellChannel.RETURN_ONLY)
        is_own = party in self.sites and frame.get_header(MessageHeaderKey.ORIGIN) == party
        return is_own and inner in (None, wire.CHANNEL, CellChannel.RETURN_ONLY) and not wire.holds_objects(frame)

    def _caller(self, call: Message) -> str:
        return self.sites[call.get_header(CellMessageAuthHeaderKey.CLIENT_NAME)]

    def _poll(self, call: Message) -> Message:
        process, holding = call.get_header(wire.PROCESS), call.get_header(wire.TICKET)
        reply = make_reply(ReturnCode.OK)
        try:
            if letter := self.mailboxes.poll(self._caller(call), process, holding, wire.POLL_SECONDS):
                reply.headers[wire.TICKET], reply.payload = letter
        except Replaced:
            reply.set_header(wire.REPLACED, True)
        return reply

    def _answer(self, call: Message) -> Message:
        self.mailboxes.answer(self._caller(call), call.get_header(wire.TICKET), bytes(call.payload))
        return make_reply(ReturnCode.OK)


class _Commands(CommandModule):
    def __init__(self, commands: Mapping[str, Command]) -> None:
        self.commands = {policy.COMMANDS[name]: command for name, command in commands.items()}

    def get_spec(self) -> CommandModuleSpec:
        specs = [
            CommandSpec(name, name, name, self._handle, authz_func=lambda *_: PreAuthzReturnCode.REQUIRE_AUTHZ)
            for name in self.commands
        ]
        return CommandModuleSpec(PROJECT, specs)

    def _handle(self, connection: Connection, words: list[str]) -> None:
        try:
            result = {"result": self.commands[words[0]](connection.get_prop(ConnProps.CMD_PROPS))}
        except CrswinError as error:
            result = {"error": str(error)}  # type: ignore[dict-item]
        connection.append_success("", make_meta(MetaStatusValue.OK, extra=result))
