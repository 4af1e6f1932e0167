"""A site's connection: a FLARE client that opens no port, takes no calls, and cannot run a job or a command."""

import queue
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nvflare.apis.fl_constant import ConnectionSecurity
from nvflare.apis.fl_context import FLContext
from nvflare.apis.fl_exception import FLCommunicationError
from nvflare.apis.signal import Signal
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey, MessageType, ReturnCode
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.drivers.driver_params import DriverParams
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_const import STREAM_CHANNEL, StreamHeaderKey
from nvflare.fuel.sec.authn import set_add_auth_headers_filters
from nvflare.private.defs import CellMessageHeaderKeys, ClientType
from nvflare.private.fed.authenticator import Authenticator

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare import wire
from crswin_nnunet.federated.flare.foreground import return_memory
from crswin_nnunet.federated.flare.kits import PROJECT, Kit

_PATIENCE_SECONDS = 60.0  # without a frame from the server, before a call is given up and made again
_NO_LIMIT = 1e6  # FLARE's own timeout runs on while a reply waits behind our upload
_RETRY_SECONDS = 1.0


class Link:
    """Calls the server from a thread of its own, so that the site is heard while it trains."""

    def __init__(self, kit: Kit, log: Path, say: Callable[[str], None]) -> None:
        self.kit, self.log, self.say = kit, log, say
        self._process = uuid.uuid4().hex
        self._requests: queue.Queue[bytes | Exception] = queue.Queue()
        self._replies: queue.Queue[bytes] = queue.Queue()
        self._said = ""

    def serve(self, handle: Callable[[bytes], bytes]) -> NoReturn:
        """Answer the server's requests on this thread, for ever, and through any restart of the server."""
        threading.Thread(target=self._keep_calling, name="link", daemon=True).start()
        while True:
            self._replies.put(handle(self._next_request()))

    def _next_request(self) -> bytes:
        if isinstance(request := self._requests.get(), Exception):
            raise request
        return request

    def _keep_calling(self) -> None:
        try:
            self._join()
            while True:
                if ticket := self._fetch():
                    self._deliver(ticket)
                    return_memory()
        except Exception as error:
            self._requests.put(error)

    def _join(self) -> None:
        while not self._is_reachable():
            time.sleep(_RETRY_SECONDS)
        wire.keep_log(self.log)
        wire.confine_settings(self.kit)
        flare_decomposers.register()
        self._cell = _cell(self.kit)
        self._outage = _Outage(self._cell)
        while not self._register():
            time.sleep(_RETRY_SECONDS)

    def _register(self) -> bool:
        """The token is signed by the server's key, so it outlives the server's process."""
        kit = self.kit
        files = (str(kit.authority), str(kit.key), str(kit.certificate))
        authenticator = Authenticator(
            *(self._cell, PROJECT, kit.identity, ClientType.REGULAR, kit.server, True, *files),
            msg_timeout=_PATIENCE_SECONDS,
            retry_interval=_RETRY_SECONDS / 4,
            timeout=_PATIENCE_SECONDS,
        )
        try:
            token, signature, session, _ = authenticator.authenticate(FLContext(), Signal())
        except FLCommunicationError as error:
            if self._is_reachable():
                self._report(f"The server has not admitted this site yet: {error}")
            return False
        set_add_auth_headers_filters(self._cell, kit.identity, token, signature, session)
        return True

    def _fetch(self) -> str | None:
        reply = self._call(wire.POLL, None)
        if reply is None or not reply.get_header(wire.TICKET):
            return None
        self._requests.put(bytes(reply.payload))
        return reply.get_header(wire.TICKET)

    def _deliver(self, ticket: str) -> None:
        answer = None
        while answer is None:
            try:
                answer = self._replies.get(timeout=wire.POLL_SECONDS)
            except queue.Empty:
                self._call(wire.POLL, ticket)
        while self._call(wire.ANSWER, ticket, answer) is None:
            pass

    def _call(self, topic: str, ticket: str | None, payload: bytes = b"") -> Message | None:
        """The server's reply, or None after a pause if there is none."""
        self._outage.postpone()
        call = Message({wire.PROCESS: self._process, wire.TICKET: ticket}, payload)
        reply = self._cell.send_request(
            channel=wire.CHANNEL,
            topic=topic,
            target=FQCN.ROOT_SERVER,
            request=call,
            timeout=_NO_LIMIT,
            optional=True,
            abort_signal=self._outage,
        )
        if reply.get_header(MessageHeaderKey.RETURN_CODE) != ReturnCode.OK:
            self._is_reachable()
            time.sleep(_RETRY_SECONDS)
            return None
        if reply.get_header(wire.REPLACED):
            raise CrswinError(f"Another process has joined with the kit {self.kit.folder}. Each site needs its own.")
        self._report(f"Connected to {self.kit.address}")
        return reply

    def _is_reachable(self) -> bool:
        if obstacle := self.kit.obstacle():
            self._report(f"{obstacle}. Trying again until it can.")
        return not obstacle

    def _report(self, state: str) -> None:
        if state != self._said:
            self._said = state
            self.say(state)


class _Outage(Signal):
    """Ends a call whose reply can no longer come: the connection has closed, or has fallen silent."""

    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self.core = cell.core_cell
        self.postpone()
        self.core.add_incoming_filter(channel="*", topic="*", cb=self.postpone)

    def postpone(self, _frame: Message | None = None) -> None:
        self.deadline = time.monotonic() + _PATIENCE_SECONDS

    @property
    def triggered(self) -> bool:
        return time.monotonic() > self.deadline or not self.core.is_cell_connected(FQCN.ROOT_SERVER)


def _cell(kit: Kit) -> Cell:
    credentials = {
        DriverParams.CA_CERT.value: str(kit.authority),
        DriverParams.CLIENT_CERT.value: str(kit.certificate),
        DriverParams.CLIENT_KEY.value: str(kit.key),
        DriverParams.CONNECTION_SECURITY.value: ConnectionSecurity.MTLS,
    }
    cell = Cell(
        fqcn=kit.identity,
        root_url=f"https://{kit.address}",
        secure=True,
        credentials=credentials,
        create_internal_listener=False,
        auth_identity_map={FQCN.ROOT_SERVER: kit.server},
    )
    cell.core_cell.add_incoming_filter(channel="*", topic="*", cb=_only_replies)
    cell.core_cell.add_outgoing_request_filter(channel=CellChannel.SERVER_MAIN, topic="*", cb=_hide_address)
    cell.start()
    return cell


def _only_replies(frame: Message) -> Message | None:
    """FLARE drops the frame if this returns anything. Only the replies to registration may hold objects."""
    channel = frame.get_header(MessageHeaderKey.CHANNEL)
    if channel == STREAM_CHANNEL:
        inner = frame.get_header(StreamHeaderKey.CHANNEL)
        wanted = inner in (None, wire.CHANNEL, CellChannel.RETURN_ONLY) and not wire.holds_objects(frame)
    else:
        wanted = channel == CellChannel.SERVER_MAIN and frame.get_header(MessageHeaderKey.MSG_TYPE) == MessageType.REPLY
    return None if wanted else make_reply(ReturnCode.INVALID_REQUEST)


def _hide_address(registration: Message) -> None:
    """FLARE would send the machine's address inside the hospital's network."""
    registration.set_header(CellMessageHeaderKeys.CLIENT_IP, "")
