"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TASKS = [ROOT / f"docs/{name}.md" for name in ("tutorial", "monitors", "fine-tunes", "deploy", "review")]
PAGES = [*TASKS, ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - set(TASKS))]
"""The task pages come first, since the other pages use the files and results that they make."""

_HERE_DOCUMENT = r"^.*<<'EOF'\n(?:.*\n)*?EOF$"
_CONTINUED_LINE = r"^(?:.*\\\n)*.+"


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def shell_commands():
    """The commands of every `sh` block in order, each with the lines that belong to it, and without comments."""
    script = re.sub(r"  +#.*", "", "".join(blocks("sh")))
    return re.findall(f"{_HERE_DOCUMENT}|{_CONTINUED_LINE}", script, re.M)
