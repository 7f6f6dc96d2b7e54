"""The overview's server and the links of a home, without Dagster's and MLflow's servers."""

import json
import re
import shutil
import socket
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import dagster as dg
import forks
import planted
import pytest
from commands import result_of, trimtab
from releases import RELEASES, source_of
from servers import free_port

from trimtab.assets.comparing import publish_comparison
from trimtab.pipelines.definitions import embedded
from trimtab.pipelines.instance import open_instance
from trimtab.pipelines.listing import standing_of
from trimtab.pipelines.ui.serving import serving_overview
from trimtab.pipelines.ui.stored_links import update_stored_links
from trimtab.resources.addresses import Ports
from trimtab.resources.descriptions import NOTE
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry, parts_of
from trimtab.resources.run_resources import RunResources

MARKUP = "<script>alert(1)</script> " + "long" * 40
OTHER_PORTS = Ports(overview=41, dagster=42, mlflow=43)
"""These only stand in links. Nothing connects to them."""


@pytest.fixture(scope="module")
def original(tmp_path_factory, weights):
    """A home with an approved study, which was run with the default ports."""
    folder = tmp_path_factory.mktemp("overview")
    path = planted.write_study(folder, weights, description=MARKUP)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(folder / "home"))
        result = result_of("run", path)
        result_of("promote", path, "--why", MARKUP)
    key = Path(result["report"]).parent.name
    return SimpleNamespace(root=folder / "home", path=path, key=key, direction=result["steer"]["direction"])


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    root = shutil.copytree(original.root, tmp_path / "a copy")
    monkeypatch.setenv("TRIMTAB_HOME", str(root))
    return Home(root)


@contextmanager
def overview_of(home):
    with socket.create_server(("127.0.0.1", 0)) as listening, serving_overview(home, listening):
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"


def get(server, path, **headers):
    """The path is sent as it is, which a browser would not do. Redirects are followed."""
    with closing(HTTPConnection(urlsplit(server).netloc)) as connection:
        connection.request("GET", path, headers=headers)
        answer = connection.getresponse()
        if answer.getheader("Location"):
            return get(server, urljoin(path, answer.getheader("Location")))
        return SimpleNamespace(status=answer.status, headers=answer.headers, text=answer.read().decode())


def links_of(page):
    return {name: url for url, name in re.findall(r'<a [^>]*href="(http[^"]*)"[^>]*>\s*(\w+)', page)}


def ports_in(text):
    return set(map(int, re.findall(r"127\.0\.0\.1:(\d+)", text)))


def descriptions(home):
    client = ModelRegistry(home).client
    runs = client.search_runs([client.get_experiment_by_name("study").experiment_id])
    versions = client.search_model_versions("name = 'study'")
    model = client.get_registered_model("study")
    return [*(run.data.tags[NOTE] for run in runs), *(version.description for version in versions), model.description]


def urls_in_dagster(home):
    """Each label with its URL, from all three places where Dagster keeps a materialization."""
    with open_instance(home) as instance:
        keys = instance.get_asset_keys()
        events = list(instance.get_latest_materialization_events(keys).values())
        events += [one.event_log_entry for key in keys for one in instance.fetch_materializations(key, 9).records]
        for run in instance.get_runs():
            events += instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_MATERIALIZATION)
    entries = [entry for event in events for entry in event.asset_materialization.metadata.items()]
    return {(label, value.value) for label, value in entries if isinstance(value, dg.UrlMetadataValue)}


def served_on_other_ports(home):
    """What `trimtab ui` does to a home when it starts. The result is its warnings."""
    warnings = []
    OTHER_PORTS.remember(home.root)
    update_stored_links(home, warnings.append)
    return warnings


def test_an_empty_home_says_what_to_run(home):
    with overview_of(home) as server:
        page = get(server, "/").text
    assert "No study has a result yet" in page
    assert "refusal" in links_of(page)


def test_a_failed_night_and_an_approval_of_another_result_are_shown(original, copy, tmp_path, weights):
    moved = planted.write_study(tmp_path, weights, steer={"layers": [3]})
    result_of("relink", "study", moved)
    result_of("run", moved)
    moved.with_name("pairs.csv").unlink()
    result_of("nightly", "study", code=1)
    with overview_of(copy) as server:
        page = get(server, "/").text
        approved = re.search(r'href="([^"]*)">Another result</a> is approved', page)[1]
        assert "latest nightly run failed" in get(server, f"/{approved}").text
    assert original.key in approved
    assert served_on_other_ports(copy) == []
    (night,) = (description for description in descriptions(copy) if "`nightly`" in description)
    assert night.endswith(f"(http://127.0.0.1:41/{approved})")
    assert all(words in page for words in ("Failed", "The approved result was checked", "could not be evaluated"))


def test_only_the_files_of_reports_are_served_and_only_under_the_servers_own_names(original, copy):
    (copy.root / "trimtab.yaml").write_text("overview_ui: https://reports.example/trimtab/")
    folder = f"/reports/{original.key}"
    with overview_of(copy) as server:
        assert get(server, f"{folder}/report.html").headers["Content-Type"].startswith("text/html")
        assert get(server, f"{folder}/replies.csv").headers["Content-Disposition"].startswith("attachment")
        for path in (
            f"{folder}/record.json",
            f"{folder}/../../../trimtab.yaml",
            f"{folder}/..%2F..%2F..%2Ftrimtab.yaml",
            "/reports/../trimtab.yaml",
            "/comparisons/%2E%2E/trimtab.yaml",
            f"/reports/{'0' * 32}/report.html",
            "/docs",
        ):
            answer = get(server, path)
            assert (answer.status, "Overview" in answer.text) == (404, True), path
        statuses = [get(server, "/", Host=host).status for host in ("localhost", "reports.example", "other.example")]
        assert statuses == [200, 200, 400]
        (copy.store.root / "report" / original.key / "report.html").write_text("All is well.")
        assert "missing or damaged" in get(server, f"{folder}/report.html").text


def test_other_ports_change_every_link_but_no_evidence(original, copy, tmp_path):
    page = copy.store.root / "up_to_date" / original.key / "report.html"
    stored = copy.store.root / "report" / original.key / "report.html"
    earlier = shutil.copy(page, tmp_path / "earlier.html")
    client, version = ModelRegistry(copy).client, parts_of(original.direction)
    client.update_model_version(*version, f"Ask Sam. {client.get_model_version(*version).description}")

    assert served_on_other_ports(copy) == []
    ports = {name: urlsplit(url).port for name, url in links_of(page.read_text()).items()}
    assert ports == {"Overview": 41, "Dagster": 42, "MLflow": 43}
    assert json.loads(page.with_suffix(".json").read_text())["about"]["links"] == links_of(page.read_text())
    assert ports_in(" ".join(descriptions(copy))) == {41, 42}
    assert client.get_model_version(*version).description.startswith("Ask Sam. [The `")
    in_dagster = {(label, urlsplit(url).port) for label, url in urls_in_dagster(copy)}
    assert in_dagster == {("open_report", 41), ("overview", 41), ("mlflow", 43)}

    assert result_of("run", original.path)["report"] == str(page)
    assert ports_in(page.read_text()) == {41, 42, 43}  # A run follows the ports that were last used.
    assert stored.read_bytes() == earlier.read_bytes()
    for target in ("study", earlier, page):
        assert result_of("audit", target)["passed"]


def test_the_environment_names_ports_before_the_last_ui_does(home, monkeypatch):
    OTHER_PORTS.remember(home.root)
    monkeypatch.setenv("TRIMTAB_PORT", "44")
    assert Ports.current(home.root) == Ports(overview=41, dagster=44, mlflow=43)
    (home.root / "ports.json").write_text("{")
    assert Ports.current(home.root) == Ports(dagster=44)


def test_a_port_that_is_taken_is_refused_with_its_option(copy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = trimtab("ui", "--port", free_port(), "--mlflow-port", free_port(), "--overview-port", port)
    assert done.exit_code == 2
    assert f"Port {port} cannot be used (Address already in use). Choose another with --overview-port." in done.output
    assert not (copy.root / "ports.json").exists()


def test_beside_a_remote_dagster_links_lead_to_an_overview_only_if_the_settings_name_one(original, copy):
    def links_with(settings):
        (copy.root / "trimtab.yaml").write_text(settings)
        home = Home(copy.root)
        assert served_on_other_ports(home) == []
        page = home.store.root / "up_to_date" / original.key / "report.html"
        version = ModelRegistry(home).client.get_model_version(*parts_of(original.direction))
        return links_of(page.read_text()), re.search(r"\[Open the report\]\((.*)\)", version.description)[1]

    links, report = links_with("dagster_ui: http://dagster.example/")
    assert list(links) == ["Dagster", "MLflow"]
    assert links["Dagster"].startswith("http://dagster.example/asset-groups")
    assert re.fullmatch(r"http://127.0.0.1:43/#/experiments/1/runs/\w+/artifacts/report.html", report)
    links, report = links_with("{dagster_ui: 'http://dagster.example', overview_ui: 'http://reports.example'}")
    assert links["Overview"] == "http://reports.example/"
    assert report == f"http://reports.example/reports/{original.key}/report.html"


def test_a_dagster_project_of_ones_own_gets_no_link_to_an_overview(original, copy):
    job = embedded(original.path).resolve_job_def("run_study")
    run = job.execute_in_process(asset_selection=[dg.AssetKey(["study", "report"])])
    (shown,) = (event.materialization.metadata for event in run.get_asset_materialization_events())
    assert "overview" not in shown
    assert shown["open_report"].value == f"{shown['mlflow'].value}/artifacts/report.html"
    assert list(links_of(Path(shown["report"].value).read_text())) == ["Dagster", "MLflow"]


def test_a_comparison_leads_to_its_reports_on_disk_and_on_the_server(copy):
    report = standing_of(copy, "study").report
    page = Path(publish_comparison(RunResources.at(copy), "study", [report, report], is_of_retests=False)["report"])
    link = re.search(r'href="([^"]*report.html)"', page.read_text())[1]
    assert served_on_other_ports(copy) == []
    (path,) = re.findall(r"127.0.0.1:41(/comparisons/[^)]*)", " ".join(descriptions(copy)))
    with overview_of(copy) as server:
        assert get(server, path).text == page.read_text()
        assert get(server, urljoin(path, link)).text == (page.parent / link).read_text()


@pytest.mark.reproduce
@pytest.mark.parametrize("release", RELEASES)
def test_a_home_of_an_earlier_release_gets_todays_links(release, tmp_path, weights, home, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(home.root))
    path = planted.write_study(tmp_path, weights, planted.rows(200), probe={})
    source = source_of(release, tmp_path / "source")
    for command in (["run", path], ["nightly"]):  # Without a night the stored page is kept, and with one it is drawn.
        forks.output_of(command, source=source)
        assert served_on_other_ports(home) == []
        urls = urls_in_dagster(home)
        assert {(label, urlsplit(url).port) for label, url in urls} == {("open_report", 41), ("mlflow", 43)}
        assert ports_in(" ".join(descriptions(home))) == {41, 42}
        reports = [url for label, url in urls if label == "open_report"]
        reports += re.findall(r"\[Open the report\]\((.*?)\)", " ".join(descriptions(home)))
        with overview_of(home) as server:
            assert f"under the rules of trimtab {release}" in get(server, "/").text
            for url in reports:
                assert ports_in(get(server, urlsplit(url).path).text) == {41, 42, 43}
        assert result_of("audit", "study")["passed"]


def test_the_overview_keeps_text_as_text_and_fits_a_phone_beside_a_damaged_study(original, copy, browser):
    copy.ledger.set("studies/broken", {"name": "broken", "study": "gone.yaml"})
    copy.ledger.set("latest/broken", {"artifact": {"stage": "report", "key": "0" * 32, "content": "0"}})
    assert served_on_other_ports(copy) == []
    page = browser.new_page(viewport={"width": 390, "height": 800})
    with overview_of(copy) as server:
        page.goto(server)
    broken, sound = page.get_by_role("article").all_inner_texts()
    assert "is missing or damaged" in broken
    assert all(words in sound for words in ("Supported", "Approved", "No nightly check yet"))
    assert sound.count(MARKUP) == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 390
