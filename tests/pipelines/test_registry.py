"""MLflow's side of a home: moving it, migrating it, loading from it, and promotions that fail."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import planted
import pytest
import sqlalchemy
from alembic import command
from commands import result_of
from mlflow.exceptions import MlflowException
from mlflow.store.db.utils import _get_alembic_config
from servers import mock

import trimtab
from trimtab.audit.history import History
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry

ALIAS = "models:/study@approved"


@pytest.fixture(scope="module")
def original(tmp_path_factory, weights):
    """A home with an approved direction, and a later result that has another."""
    folder = tmp_path_factory.mktemp("registry")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(folder / "home"))
        approved = result_of("run", path := planted.write_study(folder, weights))["steer"]["direction"]
        result_of("promote", path, "--why", "first")
        latest = result_of("run", planted.write_study(folder, weights, steer={"layers": [3]}))["steer"]["direction"]
    assert latest != approved
    return {"root": folder / "home", "approved": approved, "latest": latest}


@pytest.fixture
def copy(original, tmp_path, monkeypatch):
    root = shutil.copytree(original["root"], tmp_path / "a copy")
    monkeypatch.setenv("TRIMTAB_HOME", str(root))
    return Home(root)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def in_database(home, *statements):
    with closing(sqlite3.connect(home.root / "mlflow/mlflow.db")) as connection, connection:
        return [connection.execute(statement).fetchall() for statement in statements]


def test_a_copied_home_needs_nothing_of_the_original_and_leaves_it_alone(original, copy, tmp_path, weights):
    before, hidden = contents(original["root"]), original["root"].with_name("hidden")
    original["root"].rename(hidden)
    try:
        assert result_of("audit", "study")["passed"]
    finally:
        hidden.rename(original["root"])
    new = result_of("run", planted.write_study(tmp_path, weights, planted.rows(seed=9), name="other"))
    assert result_of("nightly", "study")["nights"][0]["passed"]
    assert result_of("audit", new["steer"]["direction"])["passed"]
    assert contents(original["root"]) == before


def test_mlflow_loads_a_registered_direction_with_no_pickle(original, copy):
    registry, direction = ModelRegistry(copy), trimtab.load_direction(ALIAS)
    folder = mlflow.artifacts.download_artifacts(registry.client.get_model_version_by_alias("study", "approved").source)
    assert sorted(path.name for path in Path(folder).iterdir()) == ["MLmodel", "direction.safetensors"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", registry.uri)
        model = mlflow.pyfunc.load_model(ALIAS)
    np.testing.assert_allclose(model.predict(np.stack([direction.unit, -2 * direction.unit])), [1, -2], atol=1e-5)
    assert result_of("audit", ALIAS)["passed"]
    Path(folder, "MLmodel").write_text("flavors: {python_function: {loader_module: another}}")
    assert "MLmodel" in result_of("audit", ALIAS, code=1)["faults"][0]


def test_a_version_that_holds_another_direction_fails_the_audit(original, copy):
    """Versions start again at 1 once their model has been deleted in MLflow, so an old URI may name a new direction."""
    ModelRegistry(copy).tag(original["approved"], hash="another direction's")
    assert "in MLflow is another direction" in result_of("audit", ALIAS, code=1)["faults"][0]


def test_a_deleted_study_has_nights_only_if_it_was_approved(copy, tmp_path):
    copy.ledger.set("studies/study", {"name": "study", "study": str(tmp_path / "deleted.yaml")})
    assert "There is no study file" in result_of("nightly", code=1)["nights"][0]["summary"]
    shutil.rmtree(copy.store.root / "ledger/promotions")
    assert result_of("nightly")["nights"] == []


def test_an_older_database_is_backed_up_and_migrated(original, copy):
    uri = ModelRegistry(copy).uri
    (((newest,),),) = in_database(copy, "SELECT version_num FROM alembic_version")
    with sqlalchemy.create_engine(uri).begin() as connection:
        (config := _get_alembic_config(uri)).attributes["connection"] = connection
        command.downgrade(config, "-1")
    (((older,),),) = in_database(copy, "SELECT version_num FROM alembic_version")
    assert older != newest
    assert trimtab.load(ALIAS).about["direction"] == original["approved"]
    assert in_database(copy, "SELECT version_num FROM alembic_version") == [[(newest,)]]
    with closing(sqlite3.connect(copy.root / f"mlflow/mlflow.{older}.backup.db")) as backup:
        assert backup.execute("SELECT version_num FROM alembic_version").fetchall() == [(older,)]


def test_a_database_that_cannot_be_migrated_is_left_as_it_is_with_the_command_to_run(copy):
    in_database(copy, "UPDATE alembic_version SET version_num = 'from_the_future'")
    assert "mlflow db upgrade sqlite:///" in result_of("audit", ALIAS, code=1)["error"]
    assert in_database(copy, "SELECT version_num FROM alembic_version") == [[("from_the_future",)]]


def test_a_servers_older_database_is_not_taken_for_a_missing_version(copy, monkeypatch):
    def refuse(*_):
        raise MlflowException("Detected out-of-date database schema. Run 'mlflow db upgrade <database_uri>'")

    monkeypatch.setattr(mlflow.MlflowClient, "get_model_version_by_alias", refuse)
    with mock(lambda _: (500, {}, {})) as (url, _):
        (copy.root / "trimtab.yaml").write_text(f"mlflow: {url}")
        assert "`mlflow db upgrade URI` on the server" in result_of("audit", ALIAS, code=1)["error"]


def assert_approved(home, direction, why):
    assert trimtab.load(ALIAS).about["direction"] == direction
    assert result_of("audit", ALIAS)["passed"]
    assert [one["approved"] for one in result_of("list")["studies"] if one["study"] == "study"] == [direction]
    version = ModelRegistry(home).client.get_model_version_by_alias("study", "approved")
    assert (f"models:/study/{version.version}", version.tags["approved_why"]) == (direction, why)


def test_a_promotion_while_the_database_is_locked_leaves_the_earlier_approval(original, copy):
    def without_patience(connection, cursor, statement, *rest):
        return statement.replace("busy_timeout = 20000", "busy_timeout = 1"), rest[0]

    assert ModelRegistry(copy).client
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", without_patience, retval=True)
    try:
        with closing(sqlite3.connect(copy.root / "mlflow/mlflow.db")) as other_program:
            other_program.execute("BEGIN IMMEDIATE")
            error = result_of("promote", "study", "--why", "second", code=1)["error"]
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", without_patience)
    assert "Another program has locked a database" in error
    assert f"The earlier approval, of {original['approved']}, still stands." in error
    assert_approved(copy, original["approved"], "first")
    result_of("promote", "study", "--why", "second")
    assert_approved(copy, original["latest"], "second")


def test_a_promotion_that_stops_after_moving_the_alias_is_undone(original, copy):
    point = ModelRegistry.point

    def lose_everything(*_):
        patch.setattr(ModelRegistry, "point", lambda *_: (_ for _ in ()).throw(OSError("gone")))
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(History, "add_promotion", lose_everything)
        assert "The disk is full" in result_of("promote", "study", "--why", "second", code=1)["error"]
    assert ModelRegistry.point is point
    assert ModelRegistry(copy).resolved(ALIAS) == original["latest"]  # As after a kill, nothing could be put back.
    assert trimtab.load(ALIAS).about["direction"] == original["approved"]
    result_of("nightly", "study")
    assert_approved(copy, original["approved"], "first")
    assert "approved_why" not in ModelRegistry(copy).tags_of(original["latest"])
