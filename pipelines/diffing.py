"""`trimtab diff`: write the study that compares two models, and run it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from safetensors.numpy import save

from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.files import Record, write_whole
from trimtab.core.hashing import digest
from trimtab.core.progress import Listener
from trimtab.model.source import fingerprint_of
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.pipelines.running import Warn, run_study
from trimtab.resources.home import Home
from trimtab.resources.results import directions_of, report_of
from trimtab.resources.run_resources import RunResources

_LONGEST_NAME = 48


def _directions_for(home: Home, fingerprint: str) -> Iterator[tuple[str, Direction]]:
    """Each study of this model with its direction, if that is one vector of the residual stream. Diffs are left out."""
    for name in sorted(home.studies()):
        with suppress(BadInput, Damaged):  # A study may have no result, or no direction.
            report = report_of(home, name)
            if "diff" not in report.sections and fingerprint_of(report.content["model"]["files"]) == fingerprint:
                direction, _ = directions_of(home, report, name)
                if direction.site == "residual" and direction.vector.ndim == 1:
                    yield name, direction


def _written(direction: Direction, folder: Path) -> str:
    """Write a direction to a file that is named by its content, and give that name."""
    name = f"{digest(direction)[:16]}.safetensors"
    write_whole(folder / name, save({f"layer.{direction.layer}": direction.vector}))
    return name


def diff(
    base: str | Path,
    tuned: str | Path,
    prompts: str | Path | None = None,
    home: Home | None = None,
    watcher: Listener | None = None,
    warn: Warn | None = None,
) -> Record:
    """Say what a fine-tune changed. The result is a run's, with the keys of its `diff` section at the top too.

    The study's file is kept in the home's folder `diffs`, so the result can be audited and run again like any other.
    """
    home = home or Home.from_environment()
    model = ModelSpec(id=str(base))
    location = ModelLocation(id=str(tuned))
    given_prompts = {"prompts": str(Path(prompts).expanduser().absolute())} if prompts else {}
    fingerprint = RunResources.at(home).ctx.locate(model).fingerprint

    folder = home.root / "diffs"
    folder.mkdir(exist_ok=True)
    along = {name: _written(direction, folder) for name, direction in _directions_for(home, fingerprint)}
    settings = {"model": model.id, **given_prompts, "diff": {"tuned": location.id, "along": along}}
    label = re.sub(r"[^A-Za-z0-9]+", "_", Path(location.id).name)[:_LONGEST_NAME]
    path = folder / f"diff_{label}_{digest([model.id, location.id, given_prompts])[:6]}.yaml"
    write_whole(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())

    result = run_study(path, home, watcher, warn=warn)
    found = result["diff"] | {"report": result["report"]}
    return result | found | {"diff": found}
