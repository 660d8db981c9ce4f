import json

import pytest

from resilient import Cluster, ResilientError


def tf_config(cluster, job, index):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


def test_no_cluster():
    assert Cluster.from_env({}) == Cluster.from_env({"TF_CONFIG": "{}"}) == Cluster()


def test_the_chief_comes_first():
    cluster = Cluster.from_env(tf_config({"worker": ["b:1", "c:1"], "chief": ["a:1"]}, "worker", 1))
    assert (cluster.workers, cluster.rank, cluster.is_chief) == (("a:1", "b:1", "c:1"), 2, False)


@pytest.mark.parametrize(
    "environ, field",
    [
        ({"TF_CONFIG": "{'cluster'"}, "not valid JSON"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, "task"),
        (tf_config({"worker": ["a"]}, "worker", 0), "cluster.worker"),
        (tf_config({"worker": ["a:1"]}, "chief", 0), "task.type"),
        (tf_config({"worker": ["a:1"]}, "worker", 1), "task.index"),
    ],
)
def test_a_bad_description_names_the_field(environ, field):
    with pytest.raises(ResilientError, match=field):
        Cluster.from_env(environ)
