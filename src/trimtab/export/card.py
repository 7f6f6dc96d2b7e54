"""What goes into an exported folder beside the weights: the model card, and the original model's licences."""

import json
import re
import shutil
from pathlib import Path

from trimtab.core.files import FORMAT
from trimtab.export.base import ExportRequest
from trimtab.export.runtimes import RUNTIMES
from trimtab.model.locating import licence_files


def _runtimes_in_words(request: ExportRequest) -> str:
    sentences = [f"It is for {', '.join(request.runtimes)}.", *request.notes]
    if others := [runtime for runtime in RUNTIMES if runtime not in request.runtimes]:
        sentences.append(f"Do not load it in {' or '.join(others)}, which may lose the edit without an error.")
    return " ".join(sentences)


def write_card(folder: Path, request: ExportRequest, library: str) -> None:
    """Write the model card. Whatever comes from the study is put in a fenced block, so it is never read as markup."""
    about = request.about
    evidence = json.dumps({"format": FORMAT, **about}, indent=1, ensure_ascii=False)
    most_backticks = max(map(len, re.findall("`+", evidence)), default=0)
    fence = "`" * (3 + most_backticks)
    base = f"base_model: {json.dumps(about['model']['id'])}\n" if about["model"]["revision"] else ""
    plain_text = about["model"].get("template") is False
    prompting = " The edit was evaluated on plain text, with no chat template." if plain_text else ""
    (folder / "README.md").write_text(
        f"---\nlibrary_name: {library}\n{base}tags: [trimtab]\n---\n\n# An edited model\n\n"
        f"{_runtimes_in_words(request)}{prompting}\n\n"
        f"Its edit was chosen and evaluated by trimtab, and the verdict was **{about['verdict'].replace('_', ' ')}**. "
        "The licence of the original model applies. These are the evidence and the lineage:\n\n"
        f"{fence}json\n{evidence}\n{fence}\n",
        encoding="utf-8",
    )


def copy_licences(folder: Path, request: ExportRequest) -> None:
    """Copy the original model's licences and notices into an exported folder."""
    for path in licence_files(request.source):
        shutil.copyfile(path, folder / path.name)
