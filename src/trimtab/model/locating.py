"""Find a model's files, on disk or on the hub, and hash them without loading them."""

import glob
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core.background import map_while_importing
from trimtab.core.errors import BadInput
from trimtab.core.hashing import file_digest
from trimtab.model import adapter_files, model_files, network_files
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec

HashOf = Callable[[Path], str]


class NotFetched(BadInput):
    """A model is not a folder and could not be fetched, so nothing is known about its files."""


def _download(spec: ModelSpec, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Shows nothing for a model that is already here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=2)

        def display(self, *args: Any, **options: Any) -> bool:
            return self.format_dict["elapsed"] > self.delay and super().display(*args, **options)

    # On the hub `*` also matches a slash. This leaves out the subfolders that do not start like the templates' one.
    other_subfolders = f"[!{model_files.TEMPLATE_FOLDER[0]}]*/*"
    options: Any = {"allow_patterns": patterns, "ignore_patterns": other_subfolders, "tqdm_class": LateBar}
    try:
        return Path(snapshot_download(spec.id, revision=spec.revision, **options))
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        at = f" at revision {spec.revision!r}" if spec.revision else ""
        raise NotFetched(
            f"The model {spec.id!r}{at} is not a folder and could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check its name; for a gated model, run `hf auth login`."
        ) from error


def _files_matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _is_folder(name: str) -> bool:
    return Path(name).is_absolute() and Path(name).is_dir()


def _hashes(folder: Path, names: list[str], hash_of: HashOf) -> dict[str, str]:
    return dict(zip(names, map_while_importing(hash_of, [folder / name for name in names]), strict=True))


def _require_no_weights(spec: ModelSpec) -> None:
    if spec.adapter or not _is_folder(spec.id) or any(Path(spec.id).glob("*.safetensors")):
        raise BadInput(
            f"With `model.untrained`, {spec.id!r} must be a folder with a config.json and a tokenizer, and with no "
            "weights or adapter. For a model that is trained already, remove that key from the study's file."
        )


def locate(spec: ModelSpec, *, weights: bool = True, hash_of: HashOf = file_digest) -> ModelSource:
    """Find a model's files and hash them. In the result's spec, `id` is always the base model.

    Without `weights`, the base model's weights are neither fetched nor hashed, and the fingerprint is not the model's.
    """
    if spec.untrained:
        _require_no_weights(spec)
        weights = False
    patterns = list(model_files.STANDARD_PATTERNS)
    if spec.trust_remote_code:
        patterns += model_files.REMOTE_CODE_PATTERNS
    if weights:
        patterns.append("model*.safetensors")
    folder = Path(spec.id) if _is_folder(spec.id) else _download(spec, [*patterns, model_files.ADAPTER_CONFIG])
    if network_files.describes_a_network(folder):
        return ModelSource(spec, folder, None, _hashes(folder, [network_files.DESCRIPTION], hash_of))
    if not adapter_files.is_adapter(folder):
        base = _whole_model(spec, folder, patterns, weights, hash_of)
        return _with_adapter(base, spec.adapter, None, hash_of) if spec.adapter else base

    if spec.adapter or adapter_files.holds_weights(folder):
        raise BadInput(
            f"The folder of the model {spec.id!r} holds an adapter ({model_files.ADAPTER_CONFIG}), and "
            f"{'the study names another' if spec.adapter else 'whole weights too'}, so it is unclear what to run. Keep "
            "the base model and each adapter in folders of their own, and write `model: {id: BASE, adapter: FOLDER}`."
        )
    adapter_folder = _adapter_folder(spec.id, spec.revision)
    settings = adapter_files.checked_settings(spec.id, adapter_folder)
    base_id = adapter_files.named_base(settings, adapter_folder)
    if base_id is None or (_is_folder(base_id) and adapter_files.is_adapter(Path(base_id))):
        raise BadInput(
            f"The adapter {spec.id!r} names its base model as {settings.get('base_model_name_or_path')!r}, which is "
            "no whole model here. Say where that is, with `model: {id: BASE, adapter: FOLDER}`."
        )
    base_spec = spec.model_copy(update={"id": base_id, "revision": settings.get("revision")})
    base = locate(base_spec, weights=weights, hash_of=hash_of)
    if base.adapter_folder:
        raise BadInput(f"The base model of the adapter {spec.id!r} is an adapter itself. Merge that one first.")
    return _with_adapter(base, spec.id, spec.revision, hash_of)


def _adapter_folder(name: str, revision: str | None) -> Path:
    if _is_folder(name):
        return Path(name)
    return _download(ModelSpec(id=name, revision=revision), list(adapter_files.PATTERNS))


def _is_another_base(named: str, base: ModelSource, hash_of: HashOf) -> bool:
    """Whether an adapter's own base is known to be another model. A folder and a hub id may hold the same one."""
    if named == base.spec.id or _is_folder(named) != _is_folder(base.spec.id):
        return False
    if not _is_folder(named):  # Mirrors on the hub differ only in their owner.
        return named.rpartition("/")[2].casefold() != base.spec.id.rpartition("/")[2].casefold()
    theirs, ours = (
        _hashes(folder, _files_matching(folder, ["model*.safetensors"]), hash_of)
        for folder in (Path(named), base.folder)
    )
    return theirs != ours


def _with_adapter(base: ModelSource, name: str, revision: str | None, hash_of: HashOf) -> ModelSource:
    folder = _adapter_folder(name, revision)
    named = adapter_files.named_base(adapter_files.checked_settings(name, folder), folder)
    if named and _is_another_base(named, base, hash_of):
        raise BadInput(
            f"The adapter {name!r} was trained on {named!r}, and not on {base.spec.id!r}. Give that model. If the two "
            f"are the same, correct `base_model_name_or_path` in the adapter's {model_files.ADAPTER_CONFIG}."
        )
    own = _hashes(folder, _files_matching(folder, adapter_files.PATTERNS), hash_of)
    files = base.files | {model_files.ADAPTER_PREFIX + file: sha for file, sha in own.items()}
    return replace(base, spec=base.spec.model_copy(update={"adapter": name}), files=files, adapter_folder=folder)


def _whole_model(spec: ModelSpec, folder: Path, patterns: list[str], weights: bool, hash_of: HashOf) -> ModelSource:
    local = _is_folder(spec.id)
    revision = None if local else folder.name
    if not (folder / "config.json").is_file():
        raise BadInput(f"The model {spec.id!r} has no config.json. Give a model saved by transformers.")
    shards = [glob.escape(shard) for shard in model_files.shards_named_in(folder)]
    if weights:
        patterns = [*patterns, *shards]
        if revision and len(_files_matching(folder, shards)) < len(shards):
            _download(spec.model_copy(update={"revision": revision}), shards)

    candidates = _files_matching(folder, [*patterns, model_files.VERSIONED_VOCABULARY])
    names = sorted(model_files.fingerprinted_files(candidates))
    has_pickles = any(folder.glob("pytorch_model*.bin")) and local
    has_safetensors = bool(_files_matching(folder, ["model.safetensors", *shards]))
    if (weights or has_pickles) and not has_safetensors:
        raise BadInput(
            f"The model {spec.id!r} has no model*.safetensors weights. Other formats can run code when they are "
            "loaded, so convert them to safetensors first."
        )
    return ModelSource(spec, folder, revision, _hashes(folder, names, hash_of))


def licence_files(source: ModelSource) -> list[Path]:
    """The model's licences and notices. Those of a hub model are fetched here, since only an export needs them."""
    if source.revision:
        pinned = source.spec.model_copy(update={"revision": source.revision})
        # The hub's client warns when nothing matches, so a file that every model has is asked for too.
        _download(pinned, [*model_files.LICENCE_PATTERNS, "config.json"])
    return sorted(path for path in source.folder.iterdir() if path.is_file() and model_files.is_licence(path.name))
