"""Every route in the OpenAPI document, against every kind of caller."""

import itertools
import re
import subprocess
import sys

import pytest

from testbed.stack import JOB, LONG_JOB, UAPFORGE

PUBLIC = {"/healthz", "/readyz"}


def token(stack, name, project, role):
    command = [*UAPFORGE, "token", "create", name, "--project", project, "--role", role]
    return subprocess.check_output(command, env=stack.environment(), text=True).strip()


@pytest.fixture(scope="module")
def routes(stack):
    paths = stack.http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path, route) for path in paths.keys() - PUBLIC for method, route in paths[path].items()]


@pytest.fixture(scope="module")
def stranger(stack):
    return stack.http_as(token(stack, "stranger", "other", "admin"))


def filled(path, **values):
    return path.format_map({"job_id": "x", "sweep_id": "x", "gate_id": "x", "name": "x", "version": 1} | values)


def test_no_route_answers_without_a_valid_token(stack, routes):
    for method, path, route in routes:
        assert route["description"] and "401" in route["responses"]
        for headers in ({"Authorization": ""}, {"Authorization": "Bearer wrong"}):
            assert stack.http.request(method, filled(path), headers=headers).status_code == 401, path


def test_each_role_can_do_no_more_than_it_should(stack, routes):
    reader, submitter = (
        stack.http_as(stack.http.post("/v1/tokens", json={"name": role, "role": role}).json()["token"])
        for role in ("read", "submit")
    )
    for method, path, _ in routes:
        for_admin = method == "DELETE" or "tokens" in path
        for_reader = method == "GET" and not for_admin and not path.endswith("/download")  # weights are not theirs
        assert (reader.request(method, filled(path)).status_code == 403) != for_reader, path
        assert (submitter.request(method, filled(path)).status_code == 403) == for_admin, path
    stack.http.delete("/v1/tokens/read")
    assert reader.get("/v1/jobs").status_code == 401


def test_another_project_sees_and_changes_nothing(stack, routes, stranger, tmp_path):
    job = stack.client.wait(stack.client.submit(JOB).id, 120)
    sweep = stack.client.submit_sweep({"spec": JOB, "seeds": [0]})
    gate = stack.client.submit_gate({"model": "toy", "policy": {"spec": {"dataset": "stripes"}, "max_fooling_rate": 0}})
    (tmp_path / "delta").write_bytes(stack.client.download(job.id, "perturbation"))
    stack.client.add("perturbation", "ours", tmp_path / "delta")
    stack.http.post("/v1/tokens", json={"name": "ours"})
    for method, path, _ in routes:
        name = "toy" if "models" in path or "history" in path else "stripes" if "datasets" in path else "ours"
        url = filled(path, job_id=job.id, sweep_id=sweep.id, gate_id=gate.id[:8], name=name)
        body = {"sha256": stack.http.get(url).json()["sha256"]} if method == "PUT" else None
        if "{" in path or path == "/v1/curves":
            assert stranger.request(method, url, json=body, params={"job": job.id}).status_code == 404, url
        elif method == "GET":
            text = stranger.get(url).text
            assert not any(f'"{secret}"' in text for secret in (job.id, sweep.id, gate.id, "toy", "stripes", "ours")), (
                url
            )
    borrowed = {"model": "timm/resnet18", "data_free": True, "start_from": job.id}
    assert [stranger.post("/v1/jobs", json=spec).status_code for spec in (JOB, borrowed)] == [422, 422]


def test_the_same_bytes_in_two_projects_are_independent(stack, stranger, toy_data):
    assert stranger.post("/v1/datasets?name=same", content=toy_data.read_bytes()).status_code == 201
    assert stranger.delete("/v1/datasets/same").status_code == 204
    assert stack.client.wait(stack.client.submit(JOB).id, 120).status == "succeeded"


def test_generated_requests_get_no_server_error(stack, tmp_path):
    """Through an API of its own that refuses hub names and holds no job, so that nothing is ever run or fetched."""
    secret = token(stack, "fuzzer", "fuzzing", "admin")
    with stack.second_api(hub_downloads=False, max_upload_bytes=1) as url:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {secret}", "--checks", "not_a_server_error", "--seed", "1"]
        command += ["--max-examples", "8", "--phases", "examples,fuzzing", "--exclude-operation-id", "revoke_token"]
        run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert run.returncode == 0 and "generated" in run.stdout, run.stdout[-4000:]


def test_a_revoked_tokens_open_stream_ends(stack):
    job = stack.client.submit(LONG_JOB)
    leaving = stack.http_as(stack.http.post("/v1/tokens", json={"name": "leaving", "role": "read"}).json()["token"])
    try:
        with leaving.stream("GET", f"/v1/jobs/{job.id}/events") as response:
            lines = response.iter_lines()
            next(lines)
            stack.http.delete("/v1/tokens/leaving")
            assert len(list(itertools.islice(lines, 80))) < 80  # twenty events
        assert not stack.client.job(job.id).ended
    finally:
        stack.client.cancel(job.id)


def test_metrics_count_only_the_projects_own_requests(stack):
    quiet = stack.http_as(token(stack, "quiet", "quiet", "read"))
    stack.http.get("/v1/workers"), quiet.get("/v1/me")
    routes = set(re.findall(r'route="(\w+)"', quiet.get("/metrics").text))
    assert routes == {"show_caller"} and 'route="list_workers"' in stack.http.get("/metrics").text
