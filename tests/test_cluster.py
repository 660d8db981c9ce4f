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


def step(nodes="n[9-10]", counts="2,1", tasks=3, node=0, local=0, **more):
    names = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": counts, "STEP_NUM_TASKS": tasks}
    names |= {"NODEID": node, "LOCALID": local, "PROCID": 0, "JOB_ID": 7, "STEP_ID": 0, **more}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def ports(environ):
    return {int(address.split(":")[1]) for address in Cluster.from_env(environ).workers}


def test_a_slurm_step_with_uneven_tasks():
    found = [Cluster.from_env(step(node=n, local=i)) for n, i in [(0, 0), (0, 1), (1, 0)]]
    assert [cluster.rank for cluster in found] == [0, 1, 2]
    assert len({cluster.workers for cluster in found}) == 1
    assert [address.split(":")[0] for address in found[0].workers] == ["n9", "n9", "n10"]


def test_a_cyclic_step_serves_on_its_own_node():
    cluster = Cluster.from_env(step(counts="2(x2)", tasks=4, node=1, local=0, PROCID=1))
    assert cluster.workers[cluster.rank].startswith("n10:")


def test_ports_differ_between_tasks_steps_and_jobs():
    taken = [ports(step(JOB_ID=job, STEP_ID=n)) for job in range(4000, 4020) for n in range(3)]
    assert len(set().union(*taken)) == 20 * 3 * 3
    assert ports(step() | {"RESILIENT_PORT": "5000"}) == {5000, 5001, 5002}


def test_a_batch_script_or_sallocs_shell_is_one_worker():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert Cluster.from_env(batch) == Cluster.from_env(step(STEP_ID=4294967290)) == Cluster()


@pytest.mark.parametrize(
    "name", ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JOB_COMPLETION_INDEX"]
)
def test_a_host_list(name):
    environ = {"RESILIENT_HOSTS": "m-[0-1].m, b:9,[::1]", "RESILIENT_PORT": "70", name: "2"}
    assert Cluster.from_env(environ) == Cluster(("m-0.m:70", "m-1.m:71", "b:9", "[::1]:73"), 2)


def test_one_srun_a_node_agrees_on_ports():
    steps = [step(host, "1", 1, STEP_ID=n) for n, host in enumerate("ab")]
    found = [
        Cluster.from_env(environ | {"RESILIENT_HOSTS": "a,b", "RANK": str(rank)})
        for rank, environ in enumerate(steps)
    ]
    assert found == [Cluster(found[0].workers, 0), Cluster(found[0].workers, 1)]
