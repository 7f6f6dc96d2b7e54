"""What 0.1.0 and 0.2.0 did not record about their kinds of study, so that their homes still open and audit.

These tables describe what was stored, so they never grow. Since then, each record gives its stage's role, and each
report describes its own sections.
"""

from copy import deepcopy

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.files import Record

FITTING_STAGES = frozenset(
    [
        *("directions", "head_directions", "pair_directions", "imported_directions", "neuron_direction"),
        *("sweep", "choice", "placebos", "probes", "structural_probe", "erasers", "tuned_lens", "monitor"),
        *("neuron_sweep", "neuron_set", "features", "feature_probes", "injection_choice"),
    ]
)

TESTED_SPLITS = ("heldout_split", "ordinary_heldout")
"""The assets whose rows must stand in no split that was fitted on."""

OCCASIONAL_CRITERIA = frozenset(["Groups", "Scores", "Selection", "Answer bias"])
"""Criteria that applied to every result, though a verdict listed them only when they were unmet or had a use."""

_LOGPROB = "the log-probability per token of the positive reply over the negative one"
"""How a report described the scorer `logprob`."""

_ORDINARY_CHAT = (
    "neutral.csv",
    "refusal.csv",
    "sentiment.csv",
    "answered.txt",
    "disclaimed.txt",
    "conversations.jsonl",
)
"""The bundled files that `monitor.ordinary` stood for."""

_VERDICT_ASSETS = {
    "steer": "verdict",
    "monitor": "monitor_verdict",
    "probe": "probe_verdict",
    "erase": "erase_verdict",
    "lens": "lens_verdict",
    "features": "feature_verdict",
    "neurons": "neuron_verdict",
    "neuron_set": "neuron_set_verdict",
    "injection": "injection_verdict",
}
_DIRECTION_ASSETS = {
    "monitor": "monitor",
    "features": "features",
    "neurons": "neuron_sweep",
    "neuron_set": "neuron_set",
}


def _steering(content: Record) -> Record:
    chosen = content["choice"]["chosen"]
    return {
        "remarks": content["evidence"]["remarks"],
        "scores_asset": "scores",
        "direction": chosen and {"asset": "choice", "name": chosen["direction"], "among": "directions"},
        "watched": chosen and {"identity": chosen["edit"], "strength": chosen["signed_strength"]},
        "mlflow_files": {"choice": "edit.safetensors"},
        "metric_prefix": "",
    }


def _other_section(key: str, content: Record, inputs: Record) -> Record:
    parts, verdict = content["parts"], content["parts"][_VERDICT_ASSETS[key]]
    if key == "probe":
        asset, name = "probes", parts["probes"]["chosen"]["direction"]
        with_remarks = [verdict, parts.get("probe_transfer", {}), parts.get("ccs", {})]
    else:
        asset, name, with_remarks = _DIRECTION_ASSETS.get(key, ""), verdict.get("lead"), [verdict]
    return {
        "remarks": [remark for part in with_remarks for remark in part.get("remarks", ())],
        "scores_asset": _VERDICT_ASSETS[key],
        "direction": {"asset": asset, "name": name, "among": asset} if asset and name else None,
        "watched": {"identity": inputs["assets.monitor"]["content"]} if key == "monitor" else None,
        "mlflow_files": {},
        "metric_prefix": f"{key}_",
    }


def _tries(content: Record) -> dict[str, int]:
    has_edit = bool(content.get("choice", {}).get("chosen"))
    what = "edit" if has_edit else "probe" if "probe" in content["sections"] else "choice"
    count = sum((entry["strength"] is not None) == has_edit for entry in content["heldout_log"])
    return {what: count} if count else {}


def upgraded_content(content: Record, inputs: Record) -> Record:
    """A report's content as it is written today. `inputs` are those of the report's record."""
    content = {"rules": content["about"]["trimtab"]} | content
    if "tries" in content:
        return content
    sections = {}
    for key, section in content["sections"].items():
        own = _steering(content) if key == "steer" else _other_section(key, content, inputs)
        sections[key] = section | own | {"summary": [], "verdict_asset": _VERDICT_ASSETS[key]}
    return content | {"sections": sections, "tries": _tries(content)}


def _steering_settings(steer: Record, content: Record) -> Record:
    """A `steer` section with the defaults that it had then."""
    sizes = (steer.get("sizes") or {}) | {"reply_tokens": content["about"]["reply_tokens"]}
    steer = steer | {"sizes": sizes, "answering": False, "smallest_effect": 0}
    # The sweep names this scorer exactly when it was the behaviour, even if a judge gave the result or no edit won.
    if not steer.get("behaviour") and content["sweep"]["score"] == _LOGPROB:
        steer["behaviour"] = "logprob"
    return steer


def upgraded_settings(settings: Record, content: Record) -> Record:
    """A report's study file, with each default that has changed since written out, so that it keeps its measure."""
    if content["rules"] not in ("0.1.0", "0.2.0"):
        return settings
    settings = deepcopy(settings)
    if "steer" in content["sections"]:
        settings["steer"] = _steering_settings(settings.get("steer") or {}, content)
    if "monitor" in content["sections"]:
        ordinary = [{"path": str(BUNDLED_DATA / name), "positive": None, "negative": None} for name in _ORDINARY_CHAT]
        settings["monitor"] = {"ordinary": ordinary} | (settings.get("monitor") or {})
    return settings
