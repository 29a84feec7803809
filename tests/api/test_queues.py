import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from testbed.stack import JOB, eventually
from uapforge.api import assets, downloads, gates, history, jobs, operations, photos, sweeps, tokens
from uapforge.api.queues import FairQueue, make_queues
from uapforge.db import projects
from uapforge.errors import BusyError


def test_projects_take_turns_however_many_requests_one_has():
    async def order():
        queue, served = FairQueue(1, 1), []

        async def request(project):
            async with queue.turn(project):
                served.append(project)
                await asyncio.sleep(0.001)

        await asyncio.gather(*map(request, "aaaaabbc"))
        return "".join(served)

    assert asyncio.run(order()) == "abcabaaa"


def test_a_queue_is_bounded_in_length_and_time_and_leaks_no_slot():
    async def run():
        queue = FairQueue(2, 1, longest=2, seconds=0.05)

        async def request(project):
            async with queue.turn(project):
                return "served"

        async with queue.turn("a"):
            outcomes = await asyncio.gather(*map(request, "aab"), return_exceptions=True)
        return [*outcomes, await request("a")]

    late, refused, *others = asyncio.run(run())
    assert isinstance(late, BusyError) and "no turn within" in str(late) and "2 such requests" in str(refused)
    assert others == ["served", "served"]


def test_every_route_on_a_thread_waits_in_a_queue_that_no_project_can_fill():
    modules = (jobs, downloads, gates, history, photos, sweeps, tokens, operations)
    routers = [*(module.router for module in modules), operations.public, assets.router_for("model")]
    on_threads = [r for router in routers for r in router.routes if not inspect.iscoroutinefunction(r.endpoint)]
    assert len(on_threads) > 20 and not [route.name for route in on_threads if not route.dependencies]
    queues = make_queues().values()
    assert all(queue.share < queue.slots for queue in queues) and sum(queue.slots for queue in queues) < 40


@pytest.mark.parametrize("kind", ["teams"], indirect=True)
def test_submissions_that_wait_for_their_projects_lock_hold_up_no_other_project(stack):
    other, database = stack.http_as(stack.other_project("bystander")), stack.database()
    waiting = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
    with ThreadPoolExecutor(60) as threads, database.writing() as connection:
        projects.lock(connection, "default")
        submit = {"json": JOB, "headers": {"Idempotency-Key": "one of many"}}
        replies = [threads.submit(stack.http.post, "/v1/jobs", **submit) for _ in range(60)]
        eventually(lambda: connection.scalar(waiting))
        for _ in range(20):
            assert other.get("/v1/jobs").is_success and other.get("/readyz").is_success
        assert other.post("/v1/tokens", json={"name": "new", "role": "read"}).is_success
        assert connection.scalar(waiting) <= 3 and not any(reply.done() for reply in replies)
    assert {reply.result().status_code for reply in replies} == {202}
