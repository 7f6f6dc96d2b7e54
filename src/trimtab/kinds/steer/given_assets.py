"""The assets of a study that gives its `direction`, in place of fitting one to a contrast set."""

from trimtab.core.errors import BadInput
from trimtab.core.hashing import Hashed
from trimtab.data.fitted_rows import FittedRows
from trimtab.export.importing import read_provenance, read_vectors
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.given import imported_directions, neuron_direction, pair_directions
from trimtab.kinds.steer.given_rows import fitted_rows_of_file, reuse
from trimtab.kinds.steer.given_vectors import Imported, imported, padded_pair
from trimtab.kinds.steer.spec import DirectionSource, Neuron
from trimtab.stages.architecture import neurons_in
from trimtab.stages.directions import Directions
from trimtab.stages.fitted_rows import IMPORTED
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet
from trimtab.stages.stage_context import StageContext

DIRECTION_FIELDS = fields("method", "dropped", "directions")


def _read_files(ctx: StageContext, given: DirectionSource) -> Imported:
    counts_outputs = given.counts == "outputs"
    paths = [file.path for file in given.files or () if file.path]
    vectors = [read_vectors(path, given.layer, counts_outputs=counts_outputs) for path in paths]
    origins = [read_provenance(path) for path in paths]
    fitted_on = FittedRows.union(fitted_rows_of_file(ctx.store.storage, origin) for origin in origins)
    return imported(ctx, Hashed(vectors), [origin.sha256 for origin in origins], fitted_on)


def _prompts_kept_out(prompts: RowSet) -> int:
    return prompts.result.kept_out_of_heldout


def _require_neuron(ctx: StageContext, model: Model, neuron: Neuron) -> None:
    count = neurons_in(ctx, model, neuron.block)
    if neuron.index >= count:
        raise BadInput(f"There is no neuron {neuron.index}: a block's are 0 to {count - 1}.")


def _require_pair_to_fit(ctx: StageContext, model: Model, pair: tuple[str, str]) -> None:
    first, _ = padded_pair(ctx, model, pair).result.sides
    if len(first) > model.result.context:
        raise BadInput(
            f"The texts of `direction.pair` take {len(first)} tokens, and the model's context holds "
            f"{model.result.context}. Shorten them."
        )


def imported_asset(given: DirectionSource) -> Asset[Imported] | None:
    """The asset that reads `direction.files`, if the study names any."""
    if not given.files:
        return None
    about = "The vectors in the files that the study names."
    return Asset(
        IMPORTED,
        call(_read_files, given),
        about,
        doing="Reading the imported directions",
        source=True,
        reads=["direction"],
        show=fields("files"),
    )


def reuse_assets(shared: SharedAssets) -> list[Asset]:
    """If the study imports files, the asset that tells its report what those were fitted on."""
    about = "How many prompts were kept out of the held-out split, because the imported files were fitted on them."
    shown = fields("prompts_kept_out", "rows_are_known")
    kept_out = call(_prompts_kept_out, shared.judged_set)
    return [
        Asset(
            "reuse",
            call(reuse, files, kept_out),
            about,
            doing="Checking which prompts the imported directions were fitted on",
            show=shown,
        )
        for files in shared.imported
    ]


def given_directions(
    given: DirectionSource, shared: SharedAssets, files: Asset[Imported] | None, *, ablate: bool
) -> Asset[Directions]:
    """The asset `directions`, made from a pair of texts, a neuron, or the imported `files`."""
    model = shared.model
    if given.pair:
        make = call(pair_directions, model, given.pair)
    elif given.neuron:
        make = call(neuron_direction, model, shared.activations, given.neuron)
    else:
        assert files
        shared.imported.append(files)
        make = call(imported_directions, model, files, shared.activations, ablate)
    about = "Directions from one pair of texts, a neuron, or the imported vectors. Each is registered in MLflow."
    directions = Asset(
        "directions",
        make,
        about,
        doing="Preparing the directions that the study gives",
        gpu=True,
        show=DIRECTION_FIELDS,
    )
    if given.pair:
        directions.require(_require_pair_to_fit, model, given.pair)
    if given.neuron:
        directions.require(_require_neuron, model, given.neuron)
    return directions
