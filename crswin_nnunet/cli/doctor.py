"""``crswin doctor``."""

import typer

from crswin_nnunet.cli.display import console

_STYLES = {"ok": None, "note": "yellow", "problem": "red"}


def doctor() -> None:
    """Check that nnU-Net finds our classes, and check its folders, the device, its training step and shared memory."""
    from crswin_nnunet.workflows.doctor import doctor as examine

    findings = examine()
    for finding in findings:
        console.print(f"{finding.status:<8}{finding.subject}: {finding.detail}", style=_STYLES[finding.status])
    raise typer.Exit(1 if any(finding.status == "problem" for finding in findings) else 0)
