"""The assets of a study of dictionary features, and all else that the pipeline needs to know about it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.data.rows import read_contrast
from trimtab.data.spec import Shares
from trimtab.data.splitting import SPLITS
from trimtab.evaluate.probe_length import length_probe
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.features.dictionary import StoredDictionary, require_same_model, store_dictionary
from trimtab.kinds.features.evaluate import FeaturesVerdict, feature_verdict
from trimtab.kinds.features.fit import RankedFeatures, feature_probes, rank_features
from trimtab.kinds.features.spec import Features
from trimtab.methods.dictionary import SavedDictionary
from trimtab.methods.probes import BINARY
from trimtab.stages.sets import SHIFTED, SideTable


@dataclass(frozen=True, kw_only=True)
class FeatureAssets(KindAssets):
    """The section's assets, with the two that a `steer` section builds on."""

    dictionary: Asset[StoredDictionary]
    features: Asset[RankedFeatures]


def _best_feature(verdict: Artifact[FeaturesVerdict]) -> str:
    return verdict.result.chosen_direction


def dictionary_asset(folder: Path, key: str) -> Asset[StoredDictionary]:
    """The dictionary in a folder, which the study names under `key`."""
    return Asset(
        "dictionary",
        call(store_dictionary, SavedDictionary(folder)),
        "The sparse autoencoder that the study names.",
        doing="Reading the sparse autoencoder",
        source=True,
        reads=[key],
        paths=[folder],
        show=fields("architecture", "layer", "size"),
    )


def build(spec: Features, shared: SharedAssets) -> FeatureAssets:
    """The dictionary, its ranked features, the probes and their verdict."""
    dictionary = dictionary_asset(spec.dictionary, "features.dictionary")
    features = Asset(
        "features",
        call(rank_features, shared.model, shared.train, shared.activations, dictionary, top=spec.top),
        "The features that are most active on the positive class.",
        doing="Finding the features that go with the concept",
        gpu=True,
        show=fields("explained", "ranked"),
        registration=Registration(),
    )
    features.require(require_same_model, dictionary, shared.model)
    probes = Asset(
        "feature_probes",
        call(
            feature_probes,
            model=shared.model,
            dictionary=dictionary,
            features=features,
            train=shared.train,
            activations=shared.activations,
            select=shared.select,
            select_activations=shared.select_activations,
        ),
        "A probe on a few features, and a plain one at the same layer.",
        doing="Fitting a probe on those features",
        gpu=True,
        show=fields("size"),
    )
    on_lengths = Asset(
        "feature_length_probe",
        call(length_probe, shared.model, shared.train, shared.select, BINARY),
        "A probe that reads only the lengths of the texts, which the probe on features must beat.",
        doing="Fitting a rival to the features that reads only a text's length",
        show=fields("score", "informative"),
    )
    verdict = Asset(
        "feature_verdict",
        call(
            feature_verdict,
            model=shared.model,
            dictionary=dictionary,
            features=features,
            probes=probes,
            length_probe=on_lengths,
            heldout=shared.heldout,
            activations=shared.heldout_activations,
            side_sets=shared.side_sets,
            seed=shared.seed,
        ),
        "How both probes do on held-out rows, and on shifted sets.",
        doing="Testing the features on held-out rows",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    return FeatureAssets(
        verdict=verdict,
        frozen=[],
        direction=ChosenDirection(features, name=call(_best_feature, verdict)),
        canary=None,
        shown=[features],
        dictionary=dictionary,
        features=features,
    )


def needs(spec: Features, study: StudySettings) -> DataNeeds:
    """Two classes, and each shifted set among the side sets."""
    shifted = {
        SHIFTED + name: SideTable(partial(read_contrast, source, Shares()), must_be_unseen=True, needs_an_interval=True)
        for name, source in spec.shifted.items()
    }
    return DataNeeds(labels="two", side_tables=shifted)


def estimate(spec: Features, size: DataSize) -> Cost:
    """Every example is read twice: once for its activations, and once for its features."""
    return Cost(tokens=2 * size.all_examples * size.example_tokens, cached_splits=SPLITS)


FEATURES = StudyKind(
    "features",
    Features,
    build,
    title="Features",
    estimate=estimate,
    needs=needs,
    template=Path(__file__).with_name("section.html"),
)
