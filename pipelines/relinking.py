"""Tell a home where a study's file is now."""

from pathlib import Path

from trimtab.core.errors import BadInput, listing
from trimtab.core.files import Record
from trimtab.resources.home import Home


def relink(home: Home, name: str, path: Path) -> Record:
    """From now on the file is the study of that name, with its results, approval and nights."""
    known = home.studies()
    if name not in known:
        raise BadInput(f"There is no study called {name}. The studies are {listing(sorted(known)) or 'none'}.")
    file = home.names.load(path)
    with home.exclusive("studies"):
        home.names.relink(name, file)
    return {"study": name, "file": file.reference, "earlier_file": known[name]}
