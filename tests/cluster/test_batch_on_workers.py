import contextlib

import pytest

from tests.cluster import rig
from tests.cluster.rig import results, write_tasks
from tests.cluster.test_workers import Cluster
from tests.model_server import failure

pytestmark = pytest.mark.cluster


def test_a_task_that_fails_on_a_worker_reports_its_tokens(tmp_path, temporal, url):
    write_tasks(tmp_path, "a")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, tmp_path, temporal, url)
        cluster.model.script = lambda request: (
            failure(400, "No credit.") if request.tool_results else rig.script
        )
        cluster.worker()
        assert cluster.batch().wait() == 1
    (result,) = results(tmp_path)
    assert (result["reason"], result["steps"], result["usage"]["input"]) == ("error", 1, 10)
    assert "No credit." in result["detail"]
