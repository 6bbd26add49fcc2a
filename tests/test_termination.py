"""A terminated run publishes nothing more, and is no failure. A real signal is in integration/."""

import dagster as dg
import pytest

from dagster_ips.fault_points import FaultPoint, inject
from tests.deployment import Deployment
from tests.test_shared_runs import ids, land, stage


@pytest.mark.parametrize("error", [None, RuntimeError, dg.DagsterExecutionInterruptedError])
def test_a_terminated_run_is_not_retried_starts_no_other_step_and_causes_no_backoff(lake, error):
    def terminate():
        lake.instance.report_run_canceling(lake.instance.get_runs()[0])
        if error:
            raise error

    assets = [stage(lake, name, "src", retry_policy=dg.RetryPolicy(3)) for name in ("one", "two")]
    deployment = Deployment(lake, *assets, max_attempts=1)
    land(lake, 1)
    with inject(FaultPoint.STAGED, terminate):
        result = deployment.launch(*deployment.tick().run_requests)
    assert lake.instance.get_run_by_id(result.run_id).status is dg.DagsterRunStatus.CANCELED
    started = [e.step_key for e in result.all_events if e.is_step_start or e.is_step_restarted]
    assert (started, lake.state("one").refs) == ([assets[0].op.name], {})

    (request,) = deployment.tick().run_requests
    assert request.tags["ips/attempt"] == "1" and deployment.launch(request).success
    assert ids(lake, "one") == ids(lake, "two") == [1]
