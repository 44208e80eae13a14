"""A real Prometheus scrapes a service, set up and queried as docs/monitoring.md says."""

import json
import re
import subprocess
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest

import apex_replay as ar
from building import need
from support import ROOT, eventually, free_port
from watching import TOKEN, get, token_file

pytestmark = pytest.mark.slow
MANUAL = (ROOT / "docs/monitoring.md").read_text()


def test_prometheus_scrapes_every_shard_with_the_token(serve, tmp_path):
    need("prometheus")
    server = serve(shards=2, http_port=0, token_file=token_file(tmp_path), alpha=1, epsilon=0)
    config = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]
    config = config.replace("localhost:8080", urlsplit(server.http_url).netloc)
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 250ms}\n" + config)
    url, priorities = f"http://127.0.0.1:{free_port()}", np.arange(1.0, 1001)

    def query(expression):
        try:
            page = get(url, "/api/v1/query?" + urlencode({"query": expression}))
        except ConnectionError:
            return []
        rows = json.loads(page.body)["data"]["result"] if page.status != 503 else []
        return [value for row in rows if not np.isnan(value := float(row["value"][1]))]

    command = ["prometheus", f"--web.listen-address={urlsplit(url).netloc}"]
    with (
        subprocess.Popen(command, cwd=tmp_path) as prometheus,
        ar.Client(server.address, token=TOKEN) as client,
        ar.Actor(server.address, token=TOKEN) as actor,
        ar.Learner(server.address, token=TOKEN) as learner,
    ):
        try:
            assert eventually(lambda: query("apex_replay_shard_up"), 60) == [1, 1]
            learner.publish([1])
            eventually(actor.poll_params)
            actor.add(0, 0, 0, 0, True, priority=1)
            actor.flush()
            client.clear()
            client.insert({"x": np.arange(1000)}, priorities)
            client.sample(3000)
            eventually(lambda: query("sum(apex_replay_sampled_items_total)") == [3000])
            queries = dict(re.findall(r"^\| ([^|`]+) \| `(.*apex_replay_.*)` \|$", MANUAL, re.M))
            # A shard counts its priorities anew only now and then.
            effective = [pytest.approx(priorities.sum() ** 2 / (priorities**2).sum())]
            eventually(lambda: query(queries["Effective sample size"]) == effective)
            found = {name: eventually(lambda q=each: query(q)) for name, each in queries.items()}
            assert query("sum(apex_replay_size_items)") == [1000]
        finally:
            prometheus.kill()
    assert len(found) == 6
    assert found["Restarts in the last hour"] == [0]
    assert found["Replay ratio"] == [pytest.approx(3, rel=0.01)]
