import json
import os
import random
import subprocess

import pytest

from resilient import Cluster, ResilientError
from resilient.cluster.hosts import expand_hosts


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


def vertex(pools, pool, index):
    return {"CLUSTER_SPEC": tf_config(pools, pool, index)["TF_CONFIG"]}


def sagemaker(hosts, current):
    return {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": current}


def test_tf_config_as_platforms_write_it():
    jobs = {"master": ["a:1"], "worker": ["b:1"], "evaluator": ["e:1"], "ps": []}
    config = {"cluster": jobs, "task": {"type": "worker", "index": "0", "trial": "3"}, "job": {}}
    assert Cluster.from_env({"TF_CONFIG": json.dumps(config)}) == Cluster(("a:1", "b:1"), 1)
    assert Cluster.from_env(tf_config(jobs, "master", 0)).is_chief


def test_vertex_pools():
    pools = {"workerpool1": ["b:1", "c:1"], "workerpool0": ["a:1"], "workerpool3": ["e:1"]}
    assert Cluster.from_env(vertex(pools, "workerpool1", 1)) == Cluster(("a:1", "b:1", "c:1"), 2)


@pytest.mark.parametrize(
    "environ",
    [
        tf_config({"worker": ["a:1", "b:1"], "evaluator": ["e:1"]}, "evaluator", 0),
        tf_config({"worker": ["a:1", "b:1"]}, "evaluator", 0),
        vertex({"workerpool0": ["a:1"], "workerpool3": ["e:1"]}, "workerpool3", 0),
    ],
)
def test_an_evaluator_is_alone_and_no_chief(environ):
    cluster = Cluster.from_env(environ)
    assert (len(cluster.workers), cluster.is_chief) == (1, False)


def test_sagemaker_from_variables_or_its_file(monkeypatch, tmp_path):
    hosts, expected = ["algo-1", "algo-2"], Cluster(("algo-1:21000", "algo-2:21001"), 1)
    assert Cluster.from_env(sagemaker(hosts, "algo-2")) == expected
    (tmp_path / "config").write_text(json.dumps({"hosts": hosts, "current_host": "algo-2"}))
    monkeypatch.setattr("resilient.cluster.sagemaker._FILE", tmp_path / "config")
    assert Cluster.from_env({}) == expected


def test_precedence():
    sources = {
        "tf": tf_config({"worker": ["tf:1"]}, "worker", 0),
        "vertex": vertex({"workerpool0": ["vertex:1"]}, "workerpool0", 0),
        "list": {"RESILIENT_HOSTS": "list", "RANK": "0"},
        "algo": sagemaker(["algo"], "algo"),
        "n9": step("n9", "1", 1),
    }
    environ = {"JOB_COMPLETION_INDEX": "0"}
    for host, variables in reversed(sources.items()):
        environ |= variables
        assert Cluster.from_env(environ).workers[0].startswith(f"{host}:")


ONE = {"RESILIENT_HOSTS": "a", "RANK": "0"}
TWO = {"RESILIENT_HOSTS": "a,b"}


@pytest.mark.parametrize(
    "environ, words",
    [
        (tf_config({"worker": ["a:1"], "ps": ["p:1"]}, "worker", 0), "cluster.ps.*parameter"),
        (vertex({"workerpool0": ["a:1"], "workerpool2": ["p:1"]}, "workerpool0", 0), "pool2"),
        (tf_config({"chief": ["a:1"], "master": ["b:1"]}, "chief", 0), "one chief"),
        (tf_config({"chief": ["a:1"], "worker": ["a:1"]}, "chief", 0), "a:1 2 times"),
        (tf_config({"workers": ["a:1"]}, "workers", 0), "cluster.workers"),
        (tf_config({"worker": {"1": "a:1"}}, "worker", 1), "cluster.worker"),
        (tf_config({"worker": ["a:99999"]}, "worker", 0), "cluster.worker"),
        (tf_config({"worker": ["a:1"]}, ["worker"], 0), "task.type"),
        (tf_config({"worker": ["a:1", "b:1"]}, "worker", -1), "task.index"),
        ({"CLUSTER_SPEC": "[]"}, "CLUSTER_SPEC"),
        (sagemaker(["a", "b"], "c"), "SM_CURRENT_HOST"),
        ({"SM_CURRENT_HOST": "a"}, "SM_HOSTS"),
        (sagemaker(["a", "b"], "a") | {"OMPI_COMM_WORLD_SIZE": "16"}, "OMPI_COMM_WORLD_SIZE"),
        ({"JOB_COMPLETION_INDEX": "0"}, "Set RESILIENT_HOSTS"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "WORLD_SIZE.*Set RESILIENT_HOSTS"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_SIZE"),
        ({"PMI_SIZE": "2"}, "PMI_SIZE"),
        ({"RANK": "1"}, "RANK is 1"),
        ({"RANK": "3", "WORLD_SIZE": "1"}, "RANK is 3"),
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}, "SLURM_PROCID is 3"),
        (step(STEP_ID="0x"), "SLURM_STEP_ID"),
        *(
            (alone | others, words)
            for alone in (tf_config({"worker": ["a:1"]}, "worker", 0), ONE)
            for others, words in [
                (step(), "SLURM_STEP_NUM_TASKS is 3"),
                ({"OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_SIZE is 4"),
                ({"JOB_COMPLETION_INDEX": "3"}, "JOB_COMPLETION_INDEX is 3"),
            ]
        ),
        (TWO, "Set RANK"),
        (TWO | {"SLURM_PROCID": "0"}, "Set RANK"),
        (TWO | {"RANK": "2"}, "RANK is 2"),
        (TWO | {"RANK": "one"}, "RANK must be"),
        (TWO | {"RANK": "0", "WORLD_SIZE": "4"}, "WORLD_SIZE is 4"),
        (TWO | step("a", "1", 1), "SLURM_STEP_NUM_TASKS is 1"),
        (TWO | {"RANK": "0", "RESILIENT_PORT": "65535"}, "RESILIENT_PORT"),
        *(
            ({"RESILIENT_HOSTS": text, "RANK": "0"}, "RESILIENT_HOSTS")
            for text in ("n[1-", "n[3-1]", "n[a]", ",", "a:b", "a:1,a:1", "n[0-99999999999]")
        ),
        (step(counts="2"), "SLURM_STEP_TASKS_PER_NODE"),
        (step(counts="2(3)"), "SLURM_STEP_TASKS_PER_NODE"),
        (step(tasks=4), "SLURM_STEP_NUM_TASKS"),
        (step(nodes=""), "SLURM_STEP_NODELIST"),
        (step(node=1, local=1), "SLURM_LOCALID"),
        (step(HET_SIZE=2), "SLURM_HET_SIZE"),
        (step() | {"WORLD_SIZE": "24"}, "WORLD_SIZE is 24"),
    ],
)
def test_a_contradiction_is_refused(environ, words):
    with pytest.raises(ResilientError, match=words):
        Cluster.from_env(environ)


HOST_LISTS = {
    "n[08-10,15]": "n08 n09 n10 n15",
    "n[9-10],a,n1": "n9 n10 a n1",
    "n[099-100],n[1-002]": "n099 n100 n1 n2",
    "r[0-1]_b[0-1]": "r0_b0 r0_b1 r1_b0 r1_b1",
    "a[1-2]b[1-2]c[1-2]": "a1b1c1 a1b1c2 a2b1c1 a2b1c2 a1b2c1 a1b2c2 a2b2c1 a2b2c2",
}


@pytest.mark.parametrize("text", HOST_LISTS)
def test_host_lists(text):
    assert expand_hosts(text) == HOST_LISTS[text].split()


@pytest.mark.clusters
def test_host_lists_agree_with_scontrol(tmp_path):
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    environ = {**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf")}
    choose = random.Random(0)

    def span():
        first, width = choose.choice([0, 7, 9, 98]), choose.randint(1, 3)
        return f"{first:0{width}}" + choose.choice(["", f"-{first + 2:0{width}}"])

    def entry():
        names = ["gpu-", "r", "_b", "c"][: choose.randint(1, 4)]
        return "".join(f"{name}[{span()}{choose.choice(['', ',' + span()])}]" for name in names)

    for text in [*HOST_LISTS, *(f"{entry()},login,{entry()}" for _ in range(100))]:
        command = ["scontrol", "show", "hostnames", text]
        real = subprocess.check_output(command, env=environ, text=True, timeout=30)
        assert expand_hosts(text) == real.split(), text
