"""The dashboard while its data changes and its server fails. No worker runs, so jobs stay as a test leaves them."""

import itertools

import pytest
from playwright.sync_api import expect

from testbed import outside
from testbed.stack import Stack
from uapforge.client import Client

JOB = {"model": "timm/resnet18", "data_free": True}
_projects = itertools.count()


@pytest.fixture(scope="module")
def idle(kind, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("idle"), kind) as stack:
        stack.start("api").proxy = outside.Relay(stack.port)
        yield stack


@pytest.fixture
def project(idle, visit):
    """A client of an empty project, and a way to its pages through the proxy."""
    token = idle.other_project(f"project-{next(_projects)}")
    return Client(idle.url, token), lambda path: visit(idle.proxy, path, token)


def test_a_refresh_moves_nothing_under_the_user(project):
    client, open_at = project
    jobs = [client.submit(JOB) for _ in range(20)]
    page = open_at("/jobs")
    row = page.get_by_role("row", name=jobs[4].id[:8])
    row.get_by_text("timm/resnet18").dblclick()
    row.hover()
    page.mouse.wheel(0, 60)
    page.wait_for_timeout(300)
    state = "row => [scrollY, `${getSelection()}`, row.getBoundingClientRect().top, row.marked]"
    row.evaluate("row => row.marked = true")
    before = row.evaluate(state)
    newest = client.submit(JOB)
    client.cancel(jobs[4].id)
    expect(row).to_contain_text("cancelled")
    assert row.evaluate(state) == before and before[0] and before[1]
    page.get_by_role("button", name="Show the latest").click()
    expect(page.get_by_role("row").nth(1)).to_contain_text(newest.id[:8])


def test_filters_the_page_and_ticks_outlast_back_and_reload(project):
    client, open_at = project
    jobs = [client.submit(JOB | {"tags": ["Nightly"] * (number > 0)}) for number in range(23)]
    page = open_at("/jobs")
    page.get_by_label("Search").fill("NIGHT\tNet18 ")
    page.get_by_role("button", name="Older").click()
    expect(page.get_by_role("checkbox")).to_have_count(2)
    page.get_by_role("checkbox").first.check()
    page.get_by_role("link", name=jobs[1].id[:8]).click()
    expect(page.get_by_text("Waiting: no worker")).to_be_visible()
    for again in (page.go_back, page.reload):
        again()
        expect(page.get_by_role("checkbox")).to_have_count(2)
        expect(page.get_by_label(f"Compare {jobs[2].id[:8]}")).to_be_checked()
    page.get_by_role("button", name="Newer").click()
    expect(page.get_by_role("checkbox")).to_have_count(20)


@pytest.mark.parametrize("how", ["hanging", 502, 500])
def test_an_outage_is_said_in_sight_and_cleared(idle, project, how):
    page = project[1]("/jobs")
    banner = page.locator("#banner")
    expect(banner).to_have_text("No worker is running, so jobs wait. Start one with uapforge worker.")
    with idle.proxy.down(how):
        page.get_by_role("link", name="Gates").click()
        expect(banner).to_contain_text("This page keeps trying")
        expect(banner).to_be_in_viewport()
        expect(page.get_by_text("Loading…")).to_be_visible()
    expect(page.get_by_text("No gates yet")).to_be_visible()
    expect(banner).not_to_contain_text("This page keeps trying")
    assert not page.context.cookies()  # so no other site's request carries a credential


def test_a_submission_whose_replies_are_lost_makes_one_job(project):
    client, open_at = project
    page = open_at("/new?model=timm/resnet18&data_free=true")
    page.route("**/v1/jobs", lambda route: route.fetch() and route.abort())
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("it will not run twice")).to_be_visible()
    page.unroute("**/v1/jobs")
    page.reload()
    page.get_by_role("button", name="Submit").click()
    page.wait_for_url("**/#/job/*")
    assert [job.id for job in client.jobs()] == [page.url.rpartition("/")[2]]
