"""Hold a new evaluation of a frozen edit or monitor against the one that it was accepted on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.errors import listing
from trimtab.core.example import Prompt
from trimtab.core.files import finite
from trimtab.display.figures import interval
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.scorers import TextScorer
from trimtab.model.model_files import fingerprinted_files
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.plan import Scoring
from trimtab.stages.stage_context import Facts, StageContext, stage
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

Assets = Mapping[str, Artifact]

_CANARIES = 4
_SCORE_TOLERANCE = 0.25
_DATA = {
    "heldout_split": "the held-out rows",
    "neutral_heldout": "the neutral prompts",
    "ordinary_heldout": "the ordinary chat",
    "side_sets": "the side sets",
}


def logprob_tolerance(*models: Artifact) -> float:
    """The mean change per token that rounding alone can bring."""
    return 0.001 if all(model.facts["dtype"] == "float32" for model in models) else 0.1


@stage(Artifact, version=1)
def canary(ctx: StageContext, folder: Path, model: Model, choice: Choice, scores: Scores, scoring: Scoring) -> Facts:
    """The log-probabilities and scores of a few stored replies."""
    shown = pl.col("set") == HELDOUT, pl.col("arm").is_in([ORIGINAL_ARM, EDIT_ARM]), pl.col("reply") != ""
    few = scores.replies.filter(*shown).group_by("arm", maintain_order=True).head(_CANARIES)
    if few.is_empty():
        return {"logprobs": [], "scores": []}
    prompts, replies = few["prompt"].to_list(), few["reply"].to_list()
    logprobs = CachedModel(ctx, model).logprobs(
        [(Prompt(p), r) for p, r in zip(prompts, replies, strict=True)], [choice.edit]
    )
    return {
        "logprobs": [finite(value) for own in logprobs for value in own[0]],
        "scores": scoring.of_text(ctx, prompts, replies) if isinstance(scoring.scorer, TextScorer) else [],
    }


def drift(kept: Artifact, fresh: Artifact, model: Model) -> Iterator[str]:
    """Where the cached results would no longer come out the same."""
    for name, tolerance, cause in (
        ("logprobs", logprob_tolerance(model), "The libraries or the hardware have drifted: log-probabilities"),
        ("scores", _SCORE_TOLERANCE, "The judge or classifier answers differently: scores"),
        ("readings", logprob_tolerance(model), "The libraries or the hardware have drifted: the monitor's readings"),
    ):
        before, after = (np.array(one.facts.get(name, ()), dtype=float) for one in (kept, fresh))
        gaps = np.where(np.isnan(before) == np.isnan(after), np.nan_to_num(np.abs(after - before)), 1)
        if len(gaps) and gaps.mean() > tolerance:
            yield f"{cause} of the canary replies moved by {gaps.mean():.2g} on average, past {tolerance:g}."


def model_changes(before: Artifact, after: Artifact) -> Iterator[str]:
    old, new = before.facts, after.facts
    old_files, new_files = (
        {(name, facts["files"][name]) for name in fingerprinted_files(facts["files"])} for facts in (old, new)
    )
    if files := sorted({name for name, _ in old_files ^ new_files}):
        revisions = [one.record["model"]["revision"] for one in (before, after)]
        moved = f"; revision {revisions[0]} to {revisions[1]}" if all(revisions) else ""
        yield f"the model ({listing(files, 4)}{moved})"
    for name in ("libraries", "device", "dtype", "engine"):
        if old[name] != new[name]:
            yield f"the {name} ({old[name]} to {new[name]})"


def evaluation_changes(before: Assets, after: Assets) -> Iterator[str]:
    yield from (
        words for name, words in _DATA.items() if name in after and before[name].identity != after[name].identity
    )
    if (
        "scores" in after
        and before["scores"].record["arguments"]["scorers"] != after["scores"].record["arguments"]["scorers"]
    ):
        yield "the judge or scorers"


def _rose(before: Facts, after: Facts, sign: int) -> bool:
    """Whether the 95% interval of the difference excludes zero. It is unpaired, since the rows may have changed."""
    near, far = ("low", "high") if sign > 0 else ("high", "low")
    margin = math.hypot(after["value"] - after[near], before["value"] - before[far])
    return sign * (after["value"] - before["value"]) > margin


def _watched(verdict: Facts, sign: int) -> dict[str, tuple[Facts | None, int, bool]]:
    """Each figure's interval, the way in which it gets worse, and whether it is a change in a share."""
    if "headline" in verdict:
        figures = verdict["headline"]
        return {
            "Recall": (figures["recall"], -1, False),
            "The rate of false alarms": (figures["false_alarms"], 1, False),
        }
    damage = verdict["damage"]
    changes = {
        "The effect": (verdict["effect"], -sign, bool(verdict["scorer"]["bounds"])),
        "The change in degenerate replies": (damage["degenerate"], 1, True),
        "The change in benchmark accuracy": (damage["benchmark"], -1, True),
    }
    return (
        {name: (found and found["change"], worse, share) for name, (found, worse, share) in changes.items()}
        | {"KL": (damage["kl"], 1, False)}
        | {f"The perplexity ratio on {name}": (one["ratio"], 1, False) for name, one in damage["perplexity"].items()}
    )


def setbacks(before: Facts, after: Facts, sign: int) -> Iterator[str]:
    """From two verdicts' facts: what is significantly worse, and the gates that no longer pass."""
    earlier = _watched(before, sign)
    for name, (new, worse, share) in _watched(after, sign).items():
        if new and (old := earlier.get(name, [None])[0]) and _rose(old, new, worse):
            yield f"{name} went from {interval(old, share, share)} to {interval(new, share, share)}."
    known = {gate["name"] for gate in before["gates"] if gate["state"] != "passed"}
    yield from (gate["reason"] for gate in after["gates"] if gate["state"] != "passed" and gate["name"] not in known)


@dataclass
class Changes:
    """How a night's inputs differ from those of the accepted result, in words."""

    settings: list[str] = field(default_factory=list)
    """The study file, if it differs or cannot be read."""
    model: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """The data files that have other bytes."""
    evaluated: list[str] = field(default_factory=list)
    """The rows and judges that differ. These are known only once the files have been read."""
    complete: bool = False
    """Whether every input was compared. An evaluation that breaks off leaves some unknown."""

    @property
    def listed(self) -> list[str]:
        """The rows that differ say more than the files that hold them, so files stand only where no rows do."""
        return [*self.settings, *self.model, *(self.evaluated or self.files)]

    @property
    def sentences(self) -> list[str]:
        everything = [*self.settings, *self.model, *self.files, *self.evaluated]
        if not everything:
            return ["No input changed."] if self.complete else []
        kept = "The goal, measure and limits are still those of the accepted result."
        return [f"Changed: {', '.join(everything)}.", *([kept] if self.settings else [])]


@stage(Artifact, version=2)
def night(
    ctx: StageContext,
    folder: Path,
    accepted: Artifact | None,
    verdict: Artifact | None,
    monitor: Artifact | None,
    edit: str | None,
    time: str,
    changes: Changes,
    failures: Sequence[str],
) -> Facts:
    """The verdicts are None for what the study lacks or could not evaluate. `edit` is the hash of what is frozen."""
    held = [name for name, one in (("edit", verdict), ("monitor", monitor)) if one]
    holds = "The edit and the monitor hold." if len(held) > 1 else f"The {''.join(held)} holds."
    evidence = verdict.facts if verdict else {}
    return {
        "time": time,
        "edit": edit,
        "passed": not failures,
        "summary": " ".join([*changes.sentences, *(failures or [holds])]),
        "changes": changes.listed,
        "failures": failures,
        "verdict": evidence.get("verdict"),
        "effect": (evidence.get("effect") or {}).get("change"),
        "kl": evidence.get("damage", {}).get("kl"),
        **({name: monitor.facts["headline"][name] for name in ("recall", "false_alarms")} if monitor else {}),
    }
