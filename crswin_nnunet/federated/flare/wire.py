"""The two calls that a site makes, and FLARE's set-up in any process that sends or takes them.

A site *polls* for a request, which comes with a ticket, and *answers* under that ticket. While it works it polls on,
showing the ticket, so the server knows that it lives. Payloads are plain bytes. The server never calls a site.
"""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from nvflare.fuel.f3.cellnet.defs import Encoding, MessageHeaderKey
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey
from nvflare.fuel.utils.config_service import ConfigService

from crswin_nnunet.federated.flare.kits import Kit

CHANNEL = "crswin"
POLL, ANSWER = "poll", "answer"
# Headers
PROCESS = "crswin.process"  # drawn anew at each start of a site
TICKET = "crswin.ticket"
REPLACED = "crswin.replaced"  # another process has taken over this kit

POLL_SECONDS = 2.0


def holds_objects(message: Message) -> bool:
    """Whether FLARE would decode the payload into Python objects."""
    return Encoding.FOBS in map(
        message.get_header, (MessageHeaderKey.PAYLOAD_ENCODING, StreamHeaderKey.PAYLOAD_ENCODING)
    )


def confine_settings(kit: Kit) -> None:
    """FLARE would otherwise search the working folder, and all below it, for a file that may name code to load."""
    ConfigService.initialize(section_files={}, config_path=[str(kit.folder)])


def keep_log(file: Path | None) -> None:
    """Send FLARE's warnings to ``file``, or nowhere. They are about connections, and never leave the machine."""
    handler = RotatingFileHandler(file, maxBytes=10**7, backupCount=2) if file else logging.NullHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    logger = logging.getLogger("nvflare")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.WARNING)
    logging.getLogger("nvflare.private.fed.server.job_runner").setLevel(logging.CRITICAL)  # it misses its job store
