"""A federation on one machine, from folders of scans to a model."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crswin_nnunet.brats.sites import read_sites
from crswin_nnunet.devices import choose_device
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated import division
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.loop import Observer, Outcome, QuorumLost, federate
from crswin_nnunet.federated.privacy.encryption import write_key
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.federated.records import ROUNDS
from crswin_nnunet.federated.settings import Federation, Limits
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.files import atomic_file, locked, read_json, require_outside, write_json
from crswin_nnunet.preprocessing.raw_datasets import data_signature, is_raw_dataset
from crswin_nnunet.progress import Progress

ENGINES = ("embedded", "flare")


@dataclass(frozen=True)
class Sources:
    """Where the sites come from: one folder with a ``sites`` file or a number to ``split`` into, or a folder each."""

    folders: Sequence[Path]
    sites: Path | None = None
    split: int | None = None
    labels: str | None = None


def run_federation(
    sources: Sources,
    output: Path,
    settings: Federation,
    *,
    engine: str = "embedded",
    device: str | None = None,
    limits: Limits | None = None,
    policy: SitePolicy | None = None,
    progress: Progress = lambda stage, done: None,
    observe: Observer = lambda record, state: None,
) -> Outcome:
    """Make the sites in ``output/sites``, and train them together. Called again, it does only what is left."""
    if engine not in ENGINES:
        raise CrswinError(f"There is no engine {engine!r}. Choose from: {', '.join(ENGINES)}.")
    terms = {"device": choose_device(device).type, "limits": limits or Limits(), "policy": policy or SitePolicy()}
    with _claimed(output, sources.folders):
        progress("Reading the cases", None)
        specs = [spec.model_copy(update=terms) for spec in make_sites(sources, output, engine)]
        if engine == "embedded":
            outcome = _run_embedded(settings, specs, output, progress, observe)
        else:
            from crswin_nnunet.federated.flare.rehearsal import rehearse

            rehearsed = rehearse(settings, specs, output / "server", progress, lambda record: observe(record, None))
            outcome = _brought_up(rehearsed, output)
    own = [f"Model of site {spec.name}: {spec.work / 'model'}" for spec in specs if (spec.work / "model").exists()]
    return outcome if outcome.model else replace(outcome, notes=[*outcome.notes, *own])


@contextlib.contextmanager
def _claimed(output: Path, folders: Sequence[Path]) -> Iterator[None]:
    for folder in folders:
        if not folder.is_dir():
            raise CrswinError(f"{folder} is not a folder. Name a BraTS download or an nnU-Net raw dataset.")
        require_outside(output, folder)
    if any(output.glob("[!.]*")) and not (output / "sites" / ".lock").exists():
        raise CrswinError(f"{output} is not empty and is not a federation. Choose a new folder.")
    with locked(output / "sites"):
        yield


def make_sites(sources: Sources, output: Path, engine: str = "embedded") -> list[SiteSpec]:
    """Give each site a work folder, and the sites of a divided source a dataset in it."""
    root = (output / "sites").resolve()
    if sources.sites is None and sources.split is None:
        folders = _one_a_site(sources.folders)
        _bind(output, engine, {site: data_signature(folder) for site, folder in folders.items()}, sources.labels)
        return [
            SiteSpec(name=site, data=folders[site], work=root / name, labels=sources.labels)
            for site, name in division.folder_names(folders).items()
        ]
    if len(sources.folders) > 1 or (sources.sites and sources.split is not None):
        raise CrswinError("Give one source with either --sites or --split, or one source for each site with neither.")
    listed, source = read_sites(sources.sites) if sources.sites else {}, sources.folders[0]
    signature = data_signature(source)
    _bind(output, engine, {"": signature}, sources.labels)  # before an import replaces what the sites link to
    whole = LocalData(source.resolve(), root / "all.cases", sources.labels)
    if sources.sites:
        shares = division.by_listing(listed, whole.cases, sources.sites)
    else:
        shares = division.evenly(whole.cases, sources.split or 0)
    _record(output, "cases.json", shares, "the sites have other cases")
    specs = []
    for site, name in division.folder_names(shares).items():
        specs.append(SiteSpec(name=site, data=root / name / "data", work=root / name))
        shutil.rmtree(specs[-1].data, ignore_errors=True)  # only links, which may lead to where the source was
        division.write_share(whole, shares[site], specs[-1].data)
    return specs


def _one_a_site(folders: Sequence[Path]) -> dict[str, Path]:
    if len(folders) == 1:
        datasets = [child for child in sorted(folders[0].iterdir()) if is_raw_dataset(child)]
        if not datasets:
            raise CrswinError(
                f"Say which sites {folders[0]} has: use --sites CSV or --split N, or name a folder a site."
            )
        folders = datasets
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise CrswinError("A folder is named twice. Each site needs cases of its own.")
    # Hospitals' folders often share their last name, as in a/BraTS and b/BraTS.
    distinct = len({path.name for path in paths}) == len(paths)
    return {path.name if distinct else f"{number}-{path.name}": path for number, path in enumerate(paths, start=1)}


def _bind(output: Path, engine: str, data: dict[str, str], labels: str | None) -> None:
    _record(output, "sources.json", {"engine": engine, "data": data, "labels": labels}, "the data or engine is another")


def _record(output: Path, name: str, content: Any, change: str) -> None:
    """Write down what the run rests on. It binds once a round has been trained."""
    file, record = output / "sites" / name, {"version": 1, "content": content}
    trained = any(output.glob("sites/*/state")) or (output / "model").exists()
    if trained and (not file.exists() or read_json(file) != record):
        raise CrswinError(
            f"{output} holds another federation: now {change}. Repeat the first command, or choose a new folder."
        )
    write_json(file, record)


def _run_embedded(
    settings: Federation, specs: Sequence[SiteSpec], output: Path, progress: Progress, observe: Observer
) -> Outcome:
    if settings.privacy.secure_aggregation:
        if not (key := output / "sites" / "ckks.key").exists():
            write_key(key)
        specs = [spec.model_copy(update={"policy": spec.policy.model_copy(update={"key": key})}) for spec in specs]
    sites = {spec.name: Site(spec) for spec in specs}
    transport = EmbeddedTransport({name: site.answer for name, site in sites.items()})
    try:
        return federate(settings, transport, output, progress, observe)
    except QuorumLost as lost:  # the user runs the sites too, and so may see what they do not tell a server
        causes = [f"\n{sites[name].log}: {sites[name].error}" for name in lost.failures if sites[name].error]
        raise CrswinError(f"{lost}{''.join(causes)}") from None


def _brought_up(outcome: Outcome, output: Path) -> Outcome:
    """Copy the results from the server's folder to where the embedded engine leaves them."""
    server = outcome.report.parent
    model_files = [file for file in outcome.model.rglob("[!.]*") if file.is_file()] if outcome.model else []
    for file in (outcome.report, server / ROUNDS, *model_files):
        with atomic_file(output / file.relative_to(server)) as partial:
            shutil.copyfile(file, partial)
    return replace(outcome, model=outcome.model and output / "model", report=output / outcome.report.name)
