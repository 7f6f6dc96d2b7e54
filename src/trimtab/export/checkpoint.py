"""A whole Hugging Face folder, with the edit in its weights."""

import json
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.core.edit import Edit
from trimtab.export.base import EXPORTERS, READS_THE_STREAM, ExportRequest, Reloaded, is_a_learned_map, not_everywhere
from trimtab.export.card import copy_licences, write_card
from trimtab.export.runtimes import ATTENTION_BIAS, MLP_BIAS, OWN_HEAD, RUNTIMES, Requirement, Runtime
from trimtab.model.model_files import ADAPTER_PREFIX, WEIGHT_INDEX, is_tokenizer_file, remote_code_files, standard_files
from trimtab.model.source import ModelSource


def load_for_export(source: ModelSource) -> Any:
    """The whole model on the CPU, with any adapter merged and no gradients, so that its weights can be changed."""
    from trimtab.model.loading import load_base, with_adapter

    on_the_cpu = replace(source, spec=source.spec.model_copy(update={"device": "cpu", "device_map": None}))
    return with_adapter(load_base(on_the_cpu), on_the_cpu, merged=True).requires_grad_(False)


def obstacle_to_weights(edit: Edit, source: ModelSource) -> str | None:
    """Why an edit cannot be put into this model's weights in any format, if it cannot."""
    if source.spec.quantise or "quantization_config" in source.config:
        return "the weights are quantised"
    if is_a_learned_map(edit):
        return READS_THE_STREAM
    for step in edit.steps:
        follows_a_matrix = step.site in ("attention", "mlp") or step.place == 0
        if step.alpha and not (step.projects and follows_a_matrix):
            return "weights cannot clamp the residual stream"
    return not_everywhere(edit)


def edits_embedding(edit: Edit) -> bool:
    """Whether putting an edit into the weights changes the embedding matrix."""
    return any(step.site == "residual" and not step.adds for step in edit.steps)


def has_tied_head(source: ModelSource) -> bool:
    """Whether the embedding is also the output head. Many a config.json leaves that to its family's default."""
    from trimtab.model.loading import load_config

    config = load_config(source)
    return any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))


def _edited_config(source: ModelSource, settings: Mapping[str, bool], dtype: str) -> dict[str, Any]:
    """The original's configuration, with only the settings that the edit changed.

    transformers would save its own version's form, which older versions and other runtimes misread.
    """
    config = source.config
    text_config = config.get("text_config", config)
    text_config.update(settings)
    if "tie_word_embeddings" in settings:  # Versions differ on where a vision-language wrapper keeps it.
        config["tie_word_embeddings"] = settings["tie_word_embeddings"]
    for part in (config, text_config):
        for key in ("dtype", "torch_dtype"):
            if part.get(key) not in (None, "float32", dtype):  # Loading would round the edited weights.
                part[key] = dtype
    return config


def _copy_model_files(source: ModelSource, folder: Path) -> None:
    """Copy the tokenizer, templates, processor and remote code, byte for byte."""
    base_files = source.base.files
    names = {*standard_files(base_files), *remote_code_files(source.folder, base_files)}
    paths = {name: source.folder / name for name in names}
    if source.tokenizer_folder != source.folder:
        of_adapter = [name.removeprefix(ADAPTER_PREFIX) for name in source.files.keys() - base_files.keys()]
        paths = {name: path for name, path in paths.items() if not is_tokenizer_file(name)}
        paths |= {name: source.tokenizer_folder / name for name in standard_files(of_adapter)}
    for name in sorted(paths.keys() - {"config.json", WEIGHT_INDEX}):
        if not name.endswith(".safetensors"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(paths[name], folder / name)


@EXPORTERS.register("hf")
class Checkpoint:
    """Writes the edited model as a folder that transformers loads."""

    file: str | None = None
    runtimes: tuple[Runtime, ...] = RUNTIMES

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        if obstacle := obstacle_to_weights(edit, source):
            return obstacle
        if any(step.adds and (step.site not in source.family.biases or step.place == 0) for step in edit.steps):
            return "this architecture has no bias to add it through"
        return None

    def requirements(self, edit: Edit, source: ModelSource, chosen: Runtime | None) -> list[Requirement]:
        sites_added_to = {step.site for step in edit.steps if step.adds}
        needed = {
            OWN_HEAD: edits_embedding(edit) and has_tied_head(source),
            ATTENTION_BIAS: "heads" in sites_added_to,
            MLP_BIAS: "residual" in sites_added_to,
        }
        return [requirement for requirement, applies in needed.items() if applies]

    def write(self, folder: Path, request: ExportRequest) -> None:
        """Write the model at the precision that the edit was evaluated at."""
        from trimtab.export import weights
        from trimtab.model.layout import Layout
        from trimtab.model.loading import quiet_transformers

        source = request.source
        model = load_for_export(source)
        layout = Layout(model, source.family)
        before = weights.settings_of(layout)
        weights.bake(layout, request.edit)
        changed = {name: value for name, value in weights.settings_of(layout).items() if value != before[name]}

        model.generation_config = type(model.generation_config)()  # Saving refuses some that loading accepts.
        with quiet_transformers():
            model.save_pretrained(folder)
        for path in folder.iterdir():
            if path.suffix != ".safetensors" and path.name != WEIGHT_INDEX:
                path.unlink()
        config = _edited_config(source, changed, str(model.dtype).removeprefix("torch."))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        _copy_model_files(source, folder)
        copy_licences(folder, request)
        write_card(folder, request, "transformers")

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        from trimtab.model.loading import load_weights

        model = load_weights(replace(source.base, folder=folder))
        return lambda _: nullcontext(model)
