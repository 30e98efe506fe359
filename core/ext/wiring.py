"""Gives the lower layers the three services that they need from higher ones."""

from __future__ import annotations

from ext.autodiff.entries import tracked_routes
from ext.backend import trust
from ext.backend.device import Device
from ext.dispatch import table
from ext.lang.replaying import replaying


def _trial_failure(device: Device) -> str | None:
    from ext.ops.trial import trial_failure  # it declares all the ops, which would slow `import ext`

    return trial_failure(device)


def install() -> None:
    """`import ext` calls this."""
    table.services.tracked_routes = tracked_routes
    table.services.replaying = replaying
    trust.trial.failure = _trial_failure
