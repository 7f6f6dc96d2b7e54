"""One home with a monitor, an edit on each side of the monitor's layer, and its retest under each."""

import pytest
import served
from commands import result_of

from trimtab.resources.home import Home


@pytest.fixture(scope="package")
def results(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(folder / "home"))
        found = {"edit": result_of("run", served.write_edit(folder, weights))}
        result_of("promote", "sad", "--why", "good")
        found["monitor"] = result_of("run", served.write_monitor(folder, weights))
        found["retest"] = result_of("retest", "watch", "--edit", "sad")
        found["late"] = result_of("run", served.write_edit(folder, weights, "late", layers=[3]))
        found["retest_late"] = result_of("retest", "watch", "--edit", "late")
    return found | {"folder": folder}


@pytest.fixture
def served_home(results, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(results["folder"] / "home"))
    return Home.from_environment()
