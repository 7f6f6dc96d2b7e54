"""The Dagster jobs of one study."""

from dataclasses import replace

import dagster as dg

from trimtab.assets.exporting import EXPORT, export_asset
from trimtab.assets.factory import RESOURCE_KEY, RUN, study_definitions
from trimtab.assets.nightly import nightly_definitions
from trimtab.pipelines.cluster import executor
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.resources.trimtab_resource import trimtab_resource
from trimtab.study.loading import StudyFile


def whole_study(home: Home, file: StudyFile) -> dg.Definitions:
    """A study's assets, checks and job, with the exports that it asks for."""
    exports = [export_asset(file.name, name) for name in dict.fromkeys(file.study.export)]
    shards = home.settings.celery.shards if home.settings.celery else 0
    return study_definitions(file, shards, exports, executor(home))


def bound(home: Home, *parts: dg.Definitions, resources: RunResources | None = None) -> dg.Definitions:
    """These definitions, with the resource and the executor that they need."""
    needed = dg.Definitions(resources={RESOURCE_KEY: trimtab_resource(resources)}, executor=executor(home))
    return dg.Definitions.merge(needed, *parts)


def job_of(kind: str, study: str, reference: str, resources: RunResources | None = None) -> dg.JobDefinition:
    """One job of one study, as the code location has it. A run in this process gives its open `resources`."""
    home = resources.home if resources else Home.from_environment()
    if kind == RUN:
        own = whole_study(home, replace(home.names.load(reference), name=study))
    elif kind.startswith(EXPORT):
        asset = export_asset(study, kind.removeprefix(f"{EXPORT}_"), reference)
        own = dg.Definitions(assets=[asset], jobs=[dg.define_asset_job(f"{kind}_{study}", [asset])])
    else:
        own = nightly_definitions(study, reference)
    return bound(home, own, resources=resources).resolve_job_def(f"{kind}_{study}")
