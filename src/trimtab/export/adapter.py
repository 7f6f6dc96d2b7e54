"""A PEFT LoRA adapter. Ablating k directions changes each matrix by rank k, so the adapter is exact."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from trimtab.core.edit import Edit
from trimtab.export.base import EXPORTERS, ExportRequest, Reloaded
from trimtab.export.card import copy_licences, write_card
from trimtab.export.checkpoint import edits_embedding, has_tied_head, load_for_export, obstacle_to_weights
from trimtab.export.runtimes import (
    BLOCK_ADAPTER,
    EMBEDDING_ADAPTER,
    RUNTIMES,
    TIED_EMBEDDING_ADAPTER,
    WHOLE_EMBEDDING,
    Requirement,
    Runtime,
)
from trimtab.model.source import ModelSource


def _adapter_tensors(layout: Any, edit: Edit, stores_embedding: bool) -> tuple[dict[str, Any], list[str], list[str]]:
    """The adapter's tensors by peft's names, the modules that get a low-rank change, and those stored whole."""
    from trimtab.export.weights import removed, writers

    tensors = {}
    low_rank_modules = []
    whole_modules = []
    for step in map(layout.localised, edit.steps):
        is_embedding = step.site == "residual"
        for name, axis in writers(layout, step):
            weight = layout.decoder.get_parameter(name)
            amounts, write = removed(weight, axis, step)
            module = f"{layout.family.decoder}.{name.removesuffix('.weight')}"
            prefix = f"base_model.model.{module}"
            if is_embedding and stores_embedding:
                whole_modules.append(module)
                tensors[f"{prefix}.weight"] = (weight - amounts @ write).to(weight.dtype)
                continue
            low_rank_modules.append(module)
            a, b = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
            tensors[f"{prefix}.{a}"] = (-amounts.T).contiguous()
            tensors[f"{prefix}.{b}"] = write.T.contiguous()
    return tensors, low_rank_modules, whole_modules


@EXPORTERS.register("lora")
class Adapter:
    """Writes an ablation as a folder that peft loads."""

    file: str | None = None
    runtimes: tuple[Runtime, ...] = RUNTIMES

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        if obstacle := obstacle_to_weights(edit, source):
            return obstacle
        if source.adapter_folder:
            return "the model has an adapter already"
        if any(step.adds for step in edit.steps):
            return "an adapter can ablate, but not add"
        if source.family.experts_axis:
            return "the experts' matrices are fused"
        config = source.config.get("text_config", source.config)
        if any(setting is None or config.get(setting) for setting in source.family.biases.values()):
            return "an adapter cannot take a direction out of this model's biases"
        return None

    def requirements(self, edit: Edit, source: ModelSource, chosen: Runtime | None) -> list[Requirement]:
        if not edits_embedding(edit):
            return [BLOCK_ADAPTER]
        if not has_tied_head(source):
            return [BLOCK_ADAPTER, EMBEDDING_ADAPTER]
        return [BLOCK_ADAPTER, TIED_EMBEDDING_ADAPTER if chosen in ("vllm", "llama.cpp") else WHOLE_EMBEDDING]

    def write(self, folder: Path, request: ExportRequest) -> None:
        from safetensors.torch import save_file

        from trimtab.model.adapters import import_peft
        from trimtab.model.layout import Layout

        peft = import_peft()
        layout = Layout(load_for_export(request.source), request.source.family)
        # peft would merge a low-rank change to a tied embedding into the output head too.
        stores_embedding = has_tied_head(request.source) and "transformers" in request.runtimes
        tensors, low_rank_modules, whole_modules = _adapter_tensors(layout, request.edit, stores_embedding)
        rank = len(request.edit.steps[0].read)
        config = peft.LoraConfig(r=rank, lora_alpha=rank, modules_to_save=whole_modules or None, task_type="CAUSAL_LM")
        if layout.family.vision:  # Its modules have other names when it is loaded as a text model.
            config.task_type = None
            config.auto_mapping = {"base_model_class": type(layout.model).__name__, "parent_library": "transformers"}
        config.base_model_name_or_path = request.about["model"]["id"]
        config.revision = request.about["model"]["revision"]
        # Given to the constructor, these would become a set, whose order would differ between runs.
        config.target_modules = low_rank_modules
        config.save_pretrained(str(folder))
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        copy_licences(folder, request)
        write_card(folder, request, "peft")

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        from trimtab.model.adapters import import_peft
        from trimtab.model.loading import load_weights

        model = import_peft().PeftModel.from_pretrained(load_weights(source), folder)
        return lambda _: nullcontext(model)
