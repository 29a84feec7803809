"""What was stored keeps opening: from earlier releases, and from backups."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

import uapforge
from testbed.stack import JOB, UAPFORGE, Stack, missing_for_teams, postgres_programs, stocked
from uapforge.cli.local_runner import Local
from uapforge.datasets.pack import Dataset
from uapforge.db import assets
from uapforge.pipelines.checks import Attacks, Run
from uapforge.pipelines.gate import decide
from uapforge.pipelines.policy import Policy


def is_within(old, new):
    """Later releases may add fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/*.tar.gz")), ids=lambda path: path.name)
def test_a_home_of_each_release_opens_whole_and_its_queued_job_runs(archive, tmp_path):
    """`replies.json` has what that release answered, and a token that it issued."""
    shutil.unpack_archive(archive, tmp_path, filter="data")
    recorded = json.loads((tmp_path / "replies.json").read_text())
    with Stack(tmp_path, "embedded") as stack:
        http = stack.start("api").http_as(recorded["token"])
        for path, reply in recorded["replies"].items():
            assert is_within(reply, http.get(path).json()), path
        assert np.array_equal(stack.client.perturbation(recorded["succeeded"]), np.load(tmp_path / "delta.npy"))
        assert b"Before and after" in stack.client.download(recorded["succeeded"], "report")
        again = stack.start("worker").client.wait(recorded["queued"], 120).result
        first = stack.client.job(recorded["succeeded"]).result
        assert again.fooling_rate == pytest.approx(first.fooling_rate, abs=0.04)
        for job in map(stack.client.job, recorded.get("repeatable", ())):
            repeated = stack.client.wait(stack.client.submit(job.spec).id, 120)
            assert repeated.error == job.error
            assert not job.result or repeated.result.clean_accuracy == job.result.clean_accuracy
        for asset in stack.client.assets("dataset"):
            with stack.database().reading() as connection:
                key = assets.find(connection, "default", "dataset", asset.name).key
            dataset = Dataset(tmp_path / "home/store" / key)
            assert len([dataset.picture(row) for row in range(len(dataset))]) == asset.summary["images"]


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/e040350.tar.gz", tmp_path, filter="data")
    return tmp_path


def test_an_older_output_folder_is_a_baseline_and_knows_its_held_out_images(released):
    model, data, delta = released / "folders/plain", released / "stripes.npz", released / "out/perturbation.npy"
    same, other = (uapforge.evaluate(model, data, delta, held_out_only=True, split_seed=seed).result for seed in (0, 1))
    assert (same.scored_on, other.scored_on) == ("held_out", "dataset") and other.has("origin_unknown")
    fresh = uapforge.attack(model, data, budget={"gradients": 512})
    baseline = [Local().earlier(str(released / "out"))]
    (check,) = decide(Policy(max_regression=0), Attacks([Run(fresh.result, fresh.evidence)]), baseline)
    assert "bit for bit" in check.reason


def test_scoring_into_an_older_output_folder_keeps_its_deltas_origin(released):
    options = "--model folders/plain --dataset stripes.npz --perturbation out/perturbation.npy --out out --json"
    command = [*UAPFORGE, "evaluate", *options.split(), "--set", "held_out_only=true"]
    assert json.loads(subprocess.check_output(command, cwd=released))["scored_on"] == "held_out"
    assert json.loads((released / "out/origin.json").read_text())["finished"]


def test_an_older_homes_names_serve_a_run_in_process_before_any_server_starts(released, monkeypatch):
    monkeypatch.setenv("UAPFORGE_HOME", str(released / "home"))
    job = json.loads((released / "replies.json").read_text())["succeeded"]
    assert uapforge.evaluate("plain", "stripes", job, held_out_only=True).result.scored_on == "held_out"


def test_older_jobs_and_uploads_gain_what_is_now_kept(released):
    recorded = json.loads((released / "replies.json").read_text())
    with Stack(released, "embedded") as stack:
        client = stack.start("api").client
        assert {job.result.scored_on for job in client.jobs(status="succeeded")} == {"held_out", "dataset"}
        measured = client.history(client.job(recorded["succeeded"]).spec["model"]).versions[0].measurements.values()
        assert measured and not any(each.thorough for each in measured)
        finished = [
            json.loads(client.download(recorded[job], "origin"))["finished"] for job in ("succeeded", "cancelled")
        ]
        assert finished == [True, False]
        again = client.add("dataset", "stripes", released / "stripes.npz")  # read afresh, though its bytes are known
        assert (again.version, again.summary["labels_from"]) == (2, "labels")


def test_postgres_at_the_first_schema_is_migrated_with_its_rows(released):
    """The stored home's rows, copied table by table."""
    if missing := missing_for_teams():
        pytest.skip(f"{missing} is not installed")
    recorded, first = json.loads((released / "replies.json").read_text()), sa.MetaData()
    with Stack(released / "teams", "teams") as stack:
        with (
            stack.database().writing() as target,
            sa.create_engine(f"sqlite:///{released}/home/uapforge.db").begin() as source,
        ):
            config = Config(attributes={"connection": target})
            config.set_main_option("script_location", "uapforge:migrations")
            command.upgrade(config, "0001")
            first.reflect(source, only=lambda name, _: name not in ("alembic_version", "projects"))
            for table in first.sorted_tables:
                for row in source.execute(table.select()).mappings():
                    target.execute(table.insert(), {key: value for key, value in row.items() if value is not None})
        http = stack.start("api").http_as(recorded["token"])
        assert all(is_within(reply, http.get(path).json()) for path, reply in recorded["replies"].items())
        assert {job.result.classes for job in stack.client.jobs(status="succeeded")} == {4}


def test_a_backup_restores_results_and_runs_what_was_queued(kind, tmp_path, toy_model, toy_data):
    with Stack(tmp_path / "old", kind) as old, Stack(tmp_path / "new", kind) as new:
        stocked(old.start("api").start("worker"), toy_model, toy_data)
        done = old.client.wait(old.client.submit(JOB).id, 120)
        old.stop("worker")
        queued = old.client.submit(JOB)
        if old.postgres:
            dump = subprocess.check_output([postgres_programs() / "pg_dump", old.postgres.url])
            shutil.copytree(old.settings["storage_url"], new.settings["storage_url"])
            restore = [postgres_programs() / "psql", "-q", "-v", "ON_ERROR_STOP=1", new.postgres.url]
            subprocess.run(restore, input=dump, check=True)
        else:
            subprocess.run([*UAPFORGE, "backup", new.settings["home"]], env=old.environment(), check=True)
        new.start("api").start("worker")
        assert new.client.job(done.id) == done
        assert new.client.wait(queued.id, 120).result.provenance.hashes == done.result.provenance.hashes
