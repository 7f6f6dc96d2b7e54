"""The links in MLflow's descriptions, which lead back to Dagster and to the report.

People can edit a description in MLflow's UI. So trimtab knows its own links by their words, and leaves the rest alone.
"""

import re

from trimtab.resources.addresses import Addresses

NOTE = "mlflow.note.content"
"""The tag that holds a run's description."""

_ASSET_LINK = re.compile(r"\[The `(\w+)` asset in Dagster\]\([^)]*\)")
_REPORT_LINK = re.compile(r"\[Open the report\]\([^)]*\)")


def _with_link(description: str, earlier: re.Pattern[str], link: str) -> str:
    if earlier.search(description):
        return earlier.sub(lambda _: link, description, count=1)
    return f"{description} · {link}" if description else link


def asset_link(addresses: Addresses, study: str, asset: str) -> str:
    return f"[The `{asset}` asset in Dagster]({addresses.asset(study, asset)})"


def described(description: str, addresses: Addresses, study: str, report: str | None = None) -> str:
    """A description with a current link to Dagster, and with one to the report if its address is given."""
    earlier = _ASSET_LINK.search(description)
    asset = earlier[1] if earlier else "report"
    description = _with_link(description, _ASSET_LINK, asset_link(addresses, study, asset))
    return _with_link(description, _REPORT_LINK, f"[Open the report]({report})") if report else description
