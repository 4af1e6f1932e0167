"""How the server reaches the sites. A transport moves bytes and knows nothing of their meaning."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from crswin_nnunet.federated.messages import Failure, M, Message, Refusal, decode, encode


class Transport(Protocol):
    @property
    def sites(self) -> Sequence[str]:
        """The names of all sites, connected or not, always in the same order."""

    def exchange(
        self, sites: Sequence[str], request: Callable[[str], bytes], timeout: float
    ) -> Iterator[tuple[str, bytes | Failure]]:
        """Send ``request(site)`` to each site, and yield one answer for each, in any order.

        A site has ``timeout`` seconds. Requests are made and answers yielded one at a time, so that neither side of
        this call needs to hold them all.
        """


class Channel:
    """Messages over a transport, with the bytes counted."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self.transport, self.timeout = transport, timeout
        self.sent: Counter[str] = Counter()
        self.received: Counter[str] = Counter()

    def ask(
        self, sites: Sequence[str], request: Callable[[str], Message], reply: type[M], timeout: float | None = None
    ) -> Iterator[tuple[str, M | Failure]]:
        def encoded(site: str) -> bytes:
            data = encode(request(site))
            self.sent[site] += len(data)
            return data

        for site, answer in self.transport.exchange(sites, encoded, timeout or self.timeout):
            yield site, answer if isinstance(answer, Failure) else self._read(site, answer, reply)

    def _read(self, site: str, data: bytes, reply: type[M]) -> M | Failure:
        self.received[site] += len(data)
        try:
            return decode(data, reply, Failure)  # type: ignore[return-value]
        except Refusal as refusal:
            return Failure(reason=str(refusal))
