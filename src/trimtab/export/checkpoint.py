"""A whole Hugging Face folder, with the edit in its weights."""

import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from trimtab.core.edit import Edit
from trimtab.core.files import FORMAT, Record
from trimtab.engine.source import ModelSource
from trimtab.export.base import EXPORTERS, Reloaded, Shipment, not_everywhere


def on_the_cpu(source: ModelSource) -> ModelSource:
    return replace(source, spec=source.spec.model_copy(update={"device": "cpu", "device_map": None}))


def obstacle_to_weights(edit: Edit, source: ModelSource) -> str | None:
    if source.spec.quantise or "quantization_config" in source.config:
        return "the weights are quantised"
    linear = (step.projects and (step.site in ("attention", "mlp") or step.place == 0) for step in edit.steps)
    if any(step.alpha and not own for step, own in zip(edit.steps, linear, strict=True)):
        return "weights cannot clamp the residual stream"
    return not_everywhere(edit)


def write_card(folder: Path, about: Record, library: str) -> None:
    """All that comes from the study stands in a fenced block, where it stays text."""
    facts = json.dumps({"format": FORMAT, **about}, indent=1, ensure_ascii=False)
    fence = "`" * (3 + max(map(len, re.findall("`+", facts)), default=0))
    base = f"base_model: {json.dumps(about['model']['id'])}\n" if about["model"]["revision"] else ""
    (folder / "README.md").write_text(
        f"---\nlibrary_name: {library}\n{base}tags: [trimtab]\n---\n\n# An edited model\n\n"
        f"Its edit was chosen and evaluated by trimtab, and the verdict was **{about['verdict'].replace('_', ' ')}**. "
        "The licence of the original model applies. These are the evidence and the lineage:\n\n"
        f"{fence}json\n{facts}\n{fence}\n",
        encoding="utf-8",
    )


@EXPORTERS.register("hf")
class Checkpoint:
    file: str | None = None

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        if obstacle := obstacle_to_weights(edit, source):
            return obstacle
        if any(step.adds and (step.site not in source.family.biases or step.place == 0) for step in edit.steps):
            return "this architecture has no bias to add it through"
        return None

    def write(self, folder: Path, shipment: Shipment) -> None:
        """At the precision that the edit was evaluated at. All but the weights and their configuration is copied."""
        from trimtab.engine.layout import Layout
        from trimtab.engine.loading import load_weights
        from trimtab.export.weights import bake

        source, model = shipment.source, load_weights(on_the_cpu(shipment.source))
        bake(Layout(model, source.family), shipment.edit)
        model.generation_config = type(model.generation_config)()  # Saving refuses some that loading accepts.
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        for name in (name for name in source.files if name != "config.json" and ".safetensors" not in name):
            shutil.copyfile(source.folder / name, folder / name)
        write_card(folder, shipment.about, "transformers")

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        from trimtab.engine.loading import load_weights

        model = load_weights(replace(source, folder=folder))
        return lambda _: nullcontext(model)
