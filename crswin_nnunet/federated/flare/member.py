"""``crswin federate site``."""

from collections.abc import Callable
from typing import NoReturn

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.flare.foreground import claimed
from crswin_nnunet.federated.flare.kits import Kit
from crswin_nnunet.federated.flare.link import Link
from crswin_nnunet.federated.site import Site, SiteSpec

FAILED = "A request failed: "


def run_site(kit: Kit, spec: SiteSpec, say: Callable[[str], None]) -> NoReturn:
    """Check the cases, then answer the kit's server until the process is ended."""
    if not spec.data.is_dir():
        raise CrswinError(f"{spec.data} is not a folder. Give a BraTS download or an nnU-Net raw dataset.")
    site = Site(spec)
    with claimed(spec.work, site.log.name, "site"):
        site.log.touch()
        say(f"Site {spec.name}: {len(site.data.cases)} case(s). All that leaves is listed in {site.audit}.")

        def answer(request: bytes) -> bytes:
            reply = site.answer(request)
            if site.guard.news:
                say(site.guard.news)
            if site.error:
                say(FAILED + site.error)
            return reply

        Link(kit, spec.work / "flare.log", say).serve(answer)
