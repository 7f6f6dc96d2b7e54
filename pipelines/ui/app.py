"""The web app that serves the overview, and each report and comparison as a full page with its attachments.

A request names an artifact by its key, and a file by a name in that artifact's record. So it can reach no other file.
"""

import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException

from trimtab.core.artifact import FACTS, RECORD, Artifact, Reference
from trimtab.core.errors import Problem
from trimtab.core.files import Record
from trimtab.evaluate.stored_report import PAGE
from trimtab.pipelines.ui.overview import overview_page, problem_page
from trimtab.report.comparison import COMPARISON_PAGE
from trimtab.report.writing import Report
from trimtab.resources.addresses import HOST, report_path
from trimtab.resources.home import Home
from trimtab.resources.pages import up_to_date

A = TypeVar("A", bound=Artifact)

_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
"""A night changes a page at the same address, so a browser must not show it from its cache."""


def _record(home: Home, stage: str, key: str) -> Record | None:
    is_a_key = re.fullmatch(r"[0-9a-f]{32}", key)
    return home.store.storage.read(f"{stage}/{key}/{RECORD}") if is_a_key else None


def _holding(home: Home, kind: type[A], stage: str, key: str, name: str) -> A:
    """The artifact with this key, if it has such a file. Its hashes are verified."""
    record = _record(home, stage, key)
    if record is None:
        raise HTTPException(404, f"This home has no {stage} with the key {key}. The link may be of another home.")
    if name == FACTS or name not in record["files"]:
        raise HTTPException(404, f"This {stage} has no file called {name}.")
    return home.store.open(kind, Reference.to(record))


def _sent(path: Path) -> Response:
    """A page is shown. Any other file is downloaded, so that nothing in it can run in the browser."""
    if path.name in (PAGE, COMPARISON_PAGE):
        return HTMLResponse(path.read_bytes(), headers=_HEADERS)
    return FileResponse(path, filename=path.name, headers=_HEADERS)


def _explained(request: Request, error: Exception) -> Response:
    status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (500, str(error))
    overview = "../" * (request.url.path.count("/") - 1) or "./"
    return HTMLResponse(problem_page(message, overview), status, _HEADERS)


def create_app(home: Home) -> FastAPI:
    """All links within the app are relative, so it also works behind a proxy."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    # A page of another site could otherwise read the reports, by pointing a name of its own at this machine.
    proxy = urlsplit(home.settings.overview_ui or "").hostname
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost", *([proxy] if proxy else [])])
    for error in (HTTPException, Problem, OSError):
        app.add_exception_handler(error, _explained)

    @app.get("/")
    def overview() -> Response:
        return HTMLResponse(overview_page(home), headers=_HEADERS)

    @app.get("/reports/{key}/{name}")
    def report(key: str, name: str) -> Response:
        with_nights = _record(home, "report_with_history", key)
        if with_nights:  # 0.1.0 and 0.2.0 stored a report anew after each night, and linked to that.
            return RedirectResponse(f"../../{report_path(Reference(**with_nights['inputs']['report']).key)}")
        return _sent(up_to_date(home, _holding(home, Report, "report", key, name)).folder / name)

    @app.get("/comparisons/{key}/{name}")
    def comparison(key: str, name: str) -> Response:
        return _sent(_holding(home, Artifact, "comparison", key, name).folder / name)

    @app.get("/store/up_to_date/{key}/report.html")
    def report_of_a_comparison(key: str) -> Response:
        """A comparison links to its reports by their places on disk."""
        return RedirectResponse(f"../../../{report_path(key)}")

    return app
