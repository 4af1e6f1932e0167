"""What ``privacy.py`` and ``inversion.py`` share: one federation under one privacy setting, trained and scored."""

import json
import sqlite3
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from crswin_nnunet.evaluation import evaluate
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.loop import federate
from crswin_nnunet.federated.privacy.encryption import write_key
from crswin_nnunet.federated.privacy.public_plan import public_fingerprint
from crswin_nnunet.federated.privacy.settings import PrivacySettings, SitePolicy
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.inference import predict


def train_and_score(settings: Federation, specs: Sequence[SiteSpec], unseen: Path) -> dict[str, Any]:
    """Each run has a ledger of its own, so all runs together are not private. Use public or synthetic cases."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        policy = SitePolicy(ledger=folder / "ledger", key=folder / "key")
        write_key(folder / "key")
        sites = {spec.name: Site(spec.model_copy(update={"policy": policy})).answer for spec in specs}
        outcome = federate(settings, EmbeddedTransport(sites), folder / "server")
        predict(unseen, outcome.model, folder / "masks")
        summary = evaluate(folder / "masks", unseen, protocol="2021", overlays=False).summary
        noise = _least_noise(policy.ledger) if settings.privacy.dp else 0
    if failures := [site.failure for record in outcome.rounds for site in record.sites.values() if site.failure]:
        raise RuntimeError(failures)
    dice = {region: columns["dice"].mean for region, columns in summary.items()}
    epsilon = max(site.epsilon or np.inf for site in outcome.rounds[-1].sites.values())
    return {"dice": float(np.mean(list(dice.values()))), "regions": dice, "epsilon": epsilon, "noise": noise}


def planned_for(spec: SiteSpec, geometry: dict[str, Any]) -> dict[str, Any]:
    """The public fingerprint, so that the runs without privacy get the same plan."""
    description = LocalData(spec.data, spec.work).description
    return public_fingerprint(PrivacySettings(epsilon=1, **geometry), description).model_dump()


def _least_noise(ledger: Path) -> float:
    """In sensitivities, over the sites' training."""
    with closing(sqlite3.connect(ledger)) as rows:
        return rows.execute("SELECT min(noise) FROM releases WHERE account LIKE '%/training'").fetchone()[0]


def kept(folder: Path, key: Any, compute: Callable[[], Any]) -> Any:
    """The result under ``key`` in ``folder``, so that the same command continues a benchmark that was stopped."""
    file, name = folder / "results.json", json.dumps(key)
    results = read_json(file) if file.exists() else {}
    if name not in results:
        results[name] = compute()
        write_json(file, results)
    return results[name]
